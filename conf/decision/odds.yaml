defaults: [parity, _self_]
_target_: fl_dp.methods.group_thresholds.OddsThresholds
