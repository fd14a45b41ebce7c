# local, unless the mechanism is one whose server adds the noise, as in client_level.
_target_: fl_dp.federated.trust.Trust
