_target_: fl_dp.evaluation.decision.Decision
