_target_: fl_dp.audits.membership.Membership
tuned:
  auto:
    audit: {shadows: 4}
