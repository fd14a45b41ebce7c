_target_: fl_dp.methods.fedprox.FedProx
rho: 0.01
