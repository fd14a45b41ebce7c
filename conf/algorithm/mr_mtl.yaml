_target_: fl_dp.methods.personal.MrMtl
strength: auto
