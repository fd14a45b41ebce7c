_target_: fl_dp.data.sources.heart.Heart
target: disease
positive: 1
client_column: hospital  # no feature, under any partition
log_counts: true
tuned:
  any:
    training: {batch_size: 32}
