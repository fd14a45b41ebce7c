_target_: fl_dp.data.sources.dutch.Dutch
target: occupation
positive: high
protected: sex
log_counts: true
tuned:
  any:
    training: {batch_size: 64}
