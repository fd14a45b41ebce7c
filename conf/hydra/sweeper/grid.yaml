_target_: hydra_plugins.fl_dp_packs.GridSweeper
params: {}  # the axes, as on the command line
extras: []  # further grids: the axes with some replaced; an override only narrows those
parts: []  # like extras, but they run in place of the main grid
baselines: []  # changes applied to every grid; an override leaves them alone
