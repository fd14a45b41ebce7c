_target_: fl_dp.federated.mechanism.PrivacyMechanism
