_target_: fl_dp.config.tune.GridSearch
metric: auto  # roc_auc, mse or c_index, by the task
space: {}  # the rate and the clip norm, around their defaults
seed: 1000
noise: shared
tuned:
  any:
    dataset: {validation_fraction: 0.1}
