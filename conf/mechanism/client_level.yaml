_target_: fl_dp.methods.client_level.ClientLevel
sample_rate: 0.5
tuned:
  any:
    privacy: {clip_norm: 1}
    algorithm: {weighting: equal}
