_target_: fl_dp.audits.membership.Membership
