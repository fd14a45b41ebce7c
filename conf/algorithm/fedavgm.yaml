_target_: fl_dp.methods.fedavgm.FedAvgM
server_lr: 1
momentum: 0.5
