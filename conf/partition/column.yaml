_target_: fl_dp.data.partitions.Column
column: null
