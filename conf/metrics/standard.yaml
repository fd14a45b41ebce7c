_target_: fl_dp.evaluation.evaluator.Evaluator
