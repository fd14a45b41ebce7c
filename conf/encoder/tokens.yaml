# A text as the ids of the tokenizer in encoder.name, for a module of your own.
_target_: fl_dp.data.encoding.encoder_settings.Tokens
