_target_: fl_dp.methods.scaffold.Scaffold
tuned:
  any:
    algorithm: {weighting: noise}
