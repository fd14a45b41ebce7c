_target_: fl_dp.config.tune.NoTuning
