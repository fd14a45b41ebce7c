_target_: fl_dp.models.dense.Logistic
