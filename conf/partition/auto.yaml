_target_: fl_dp.data.partitions.Iid  # unless the dataset has clients of its own
