defaults: [purchase, _self_]
_target_: fl_dp.data.sources.purchase_synthetic.PurchaseSynthetic
