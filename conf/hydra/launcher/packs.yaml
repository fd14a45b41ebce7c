_target_: hydra_plugins.fl_dp_packs.PackLauncher
n_jobs: -1  # worker processes; -1 is one for each core
