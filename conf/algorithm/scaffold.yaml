_target_: fl_dp.methods.scaffold.Scaffold
