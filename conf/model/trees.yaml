_target_: fl_dp.models.trees.Trees
