_target_: fl_dp.models.additive.Additive
knots: auto
smoothing: auto
tuned:
  any:
    training: {local_epochs: auto}
