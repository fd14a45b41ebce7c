_target_: global_adapt.GlobalAdapt
bound: 50
tolerance: 1
bound_lr: 0.1
count_share: 0.05
