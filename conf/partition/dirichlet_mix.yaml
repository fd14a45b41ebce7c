_target_: fl_dp.data.partitions.DirichletMix
alpha: 1
