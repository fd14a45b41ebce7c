# additive for a table of your own and for encoded text or images, unless one of the MLP's settings
# is given. Otherwise mlp.
_target_: fl_dp.models.dense.Mlp
