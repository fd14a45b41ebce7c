_target_: fl_dp.tasks.classification.Classification
