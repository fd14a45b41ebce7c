_target_: fl_dp.methods.shared_noise.TrustedServer
steps: 25
