defaults: [purchase, _self_]
_target_: fl_dp.data.sources.baskets.Location
test_fraction: 0.2
train_rows: 4000
test_rows: null
