_target_: fl_dp.methods.dpsgd_flamby.DpSgdFlamby
