_target_: fl_dp.federated.constraint.Constraint
