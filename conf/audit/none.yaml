_target_: fl_dp.privacy.audit.base.Audit
