_target_: fl_dp.data.sources.adult.Adult
target: income
positive: ">50K"
protected: sex
drop: fnlwgt  # a survey weight
log_counts: true
tuned:
  any:
    training: {batch_size: 64}
