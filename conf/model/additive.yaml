_target_: fl_dp.models.additive.Additive
knots: auto
smoothing: 0.03
