_target_: fl_dp.methods.reweigh.Reweigh
statistics_share: 0.1
