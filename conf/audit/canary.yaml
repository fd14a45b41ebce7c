_target_: fl_dp.privacy.audit.canary.Canary
canaries: 4000
