_target_: fl_dp.methods.output.Output
row_norm: 1
bias: 0.5
proximal: 0.01
tuned:
  any:
    training: {l2: 1e-3}
