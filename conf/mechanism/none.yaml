_target_: fl_dp.privacy.mechanisms.base.Mechanism
