_target_: fl_dp.methods.rate_constraint.Parity
slack: 0.02
statistics_share: 0.1
