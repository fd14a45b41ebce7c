defaults: [output, _self_]
_target_: fl_dp.privacy.mechanisms.objective.Objective
