_target_: fl_dp.data.sources.huggingface.HuggingFace
target: label
tuned:
  any:
    training: {batch_size: 64}
