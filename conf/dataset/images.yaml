_target_: fl_dp.data.sources.images.Images
target: class
images: image
tuned:
  any:
    training: {batch_size: 64}
