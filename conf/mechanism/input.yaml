_target_: fl_dp.privacy.mechanisms.input.Input
row_norm: 1
label_share: 0.2
