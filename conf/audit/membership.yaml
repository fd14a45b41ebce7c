_target_: fl_dp.privacy.audit.membership.Membership
