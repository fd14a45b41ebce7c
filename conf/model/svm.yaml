_target_: fl_dp.training.models.Svm
