_target_: fl_dp.data.sources.tcga_brca.TcgaBrca
target: T  # in days
event: E
horizons: [1095, 1825]
client_column: region
drop: [fold]
log_counts: true
tuned:
  any:
    training: {batch_size: 32}
  clipped:
    privacy: {clip_norm: 0.3}  # events are rare, so most rows' gradients are short
  linear unclipped:
    training: {lr: 0.1}
