_target_: fl_dp.federated.audit.Audit
