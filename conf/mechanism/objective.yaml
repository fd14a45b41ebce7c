defaults: [output, _self_]
_target_: fl_dp.methods.objective.Objective
