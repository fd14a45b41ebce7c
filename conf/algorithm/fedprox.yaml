_target_: fl_dp.training.algorithms.fedprox.FedProx
rho: 0.01
