_target_: fl_dp.models.cnn.Cnn
activation: relu
