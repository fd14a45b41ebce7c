_target_: fl_dp.methods.fedadam.FedAdam
server_lr: 0.03
beta1: 0.9
beta2: 0.99
tau: 1e-3
