_target_: fl_dp.data.partitions.Group
alpha: 1
