_target_: fl_dp.methods.local.Local
