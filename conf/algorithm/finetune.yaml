_target_: fl_dp.methods.personal.Finetune
rounds: 2
lr: 0.01
noise: true
