_target_: fl_dp.data.sources.baskets.Purchase
target: label
test_fraction: 0.5
train_rows: 10000
test_rows: 10000
log_counts: true
tuned:
  any:
    training: {batch_size: 32}
  linear:  # Pustozerova et al. 2023
    training: {lr: 0.001, l2: 1e-4, local_epochs: 50, batch_size: 1, average: 0}
  linear clipped:
    training: {local_epochs: 200, batch_size: 20}
    privacy: {clip_norm: 2}
