_target_: fl_dp.audits.canary.Canary
canaries: 4000
tuned:
  fixed:
    audit: {bound: generic}
