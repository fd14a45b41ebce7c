_target_: fl_dp.tasks.regression.Regression
