_target_: fl_dp.training.algorithms.fairfed.FairFed
beta: 0.1
statistics_share: 0.1
