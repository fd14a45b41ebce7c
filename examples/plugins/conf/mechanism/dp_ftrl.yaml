_target_: dp_ftrl.DpFtrl
