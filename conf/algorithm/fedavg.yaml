_target_: fl_dp.training.algorithms.fedavg.FedAvg
