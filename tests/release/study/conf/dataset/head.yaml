_target_: released_parts.Head
rows: 300
target: hired
protected: sex
tuned:
  any:
    training: {batch_size: 32, lr: 0.2}
