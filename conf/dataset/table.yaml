_target_: fl_dp.data.sources.table.Table
tuned:
  any:
    training: {batch_size: 64}
