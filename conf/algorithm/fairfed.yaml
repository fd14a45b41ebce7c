_target_: fl_dp.methods.fairfed.FairFed
beta: 0.1
statistics_share: 0.1
