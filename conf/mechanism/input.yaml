_target_: fl_dp.methods.input.Input
row_norm: 1
label_share: 0.2
