_target_: fl_dp.data.sources.mnist.Mnist
target: labels
schema: declared  # the encoding reads no row
log_counts: true
