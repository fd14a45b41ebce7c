_target_: fl_dp.methods.group_thresholds.ParityThresholds
slack: 0.02
private: null
tuned:
  any:
    dataset: {validation_fraction: 0.1}
    decision: {private: true}
  held_out:
    decision: {private: false}
  secret:
    decision: {private: true}
