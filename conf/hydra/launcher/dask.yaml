_target_: hydra_plugins.fl_dp_packs.PackLauncher
scheduler: tcp://127.0.0.1:8786
