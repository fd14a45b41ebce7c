_target_: fl_dp.tasks.survival.Survival
