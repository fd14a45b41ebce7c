# hashed for text and pretrained for images, or pretrained wherever encoder.name is set.
_target_: fl_dp.data.encoding.encoder_settings.Encoder
