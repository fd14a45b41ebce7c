_target_: fl_dp.data.partitions.Quantity
alpha: 1
