_target_: fl_dp.data.partitions.Dirichlet
alpha: 1
