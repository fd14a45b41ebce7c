_target_: fl_dp.methods.personal.Finetune
rounds: 8
lr: 0.01
noise: true
