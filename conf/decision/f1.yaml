_target_: fl_dp.methods.f1_threshold.F1Threshold
private: null
tuned:
  any:
    dataset: {validation_fraction: 0.1}
    decision: {private: false}
  secret:
    decision: {private: true}
