_target_: low_pass.LowPass
feedback: 0.82
