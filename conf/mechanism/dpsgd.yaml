_target_: fl_dp.privacy.mechanisms.dpsgd.DpSgd
