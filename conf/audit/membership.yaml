_target_: fl_dp.audits.membership.Membership
shadows: 4
