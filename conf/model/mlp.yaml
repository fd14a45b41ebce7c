_target_: fl_dp.models.dense.Mlp
hidden: [64, 32]
