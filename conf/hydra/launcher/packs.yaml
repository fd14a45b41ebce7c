_target_: hydra_plugins.fl_dp_packs.PackLauncher
n_jobs: -1  # the cores to use; -1 is all of them
