_target_: fl_dp.methods.shared_noise.SecureSum
colluders: 1
dropouts: 0
steps: 25
