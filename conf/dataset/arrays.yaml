_target_: fl_dp.data.sources.arrays.Arrays
target: labels
protected: groups  # if there is such an array
schema: declared  # the encoding reads no row
tuned:
  any:
    training: {batch_size: 64}
