_target_: fl_dp.training.models.Mlp
hidden: [64, 32]
