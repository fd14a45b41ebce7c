_target_: fl_dp.audits.canary.Canary
canaries: 4000
