_target_: fl_dp.methods.newton.algorithm.Newton
