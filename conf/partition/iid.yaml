_target_: fl_dp.data.partitions.Iid
