_target_: fl_dp.methods.dpsgd.DpSgd
