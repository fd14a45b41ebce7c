_target_: fl_dp.data.encoding.encoder_settings.Encoder
