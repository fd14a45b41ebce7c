_target_: fl_dp.federated.trust.Trust
