_target_: fl_dp.federated.algorithm.Constraint
