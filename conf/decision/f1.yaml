_target_: fl_dp.methods.f1_threshold.F1Threshold
tuned:
  any:
    dataset: {validation_fraction: 0.1}
