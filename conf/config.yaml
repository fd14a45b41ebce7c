defaults:
  - _self_
  - dataset: census
  - encoder: auto
  - partition: auto
  - mechanism: dpsgd
  - trust: auto
  - model: auto
  - algorithm: fedavg
  - constraint: none
  - audit: none
  - decision: argmax
  - metrics: standard
  - tune: none
  - experiment: null
  - override hydra/sweeper: grid
  - override hydra/launcher: packs
  - override hydra/help: fl_dp
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

epsilon: 10
nodes: 15
rounds: 20
seed: 0
device: auto
engine: auto
calibration: auto  # or none, for plain training
local_metrics: false
baselines: false
forecast: auto  # whether to foretell each job's release; auto does for your own table

# A null here takes its value from the `tuned` rules: those below, then those of the dataset, the
# algorithm, the mechanism, the trust, the audit, the decision and tune. A rule applies to jobs that have every
# trait in its name: any, linear, clipped or unclipped (whether each row's gradient is clipped),
# held_out (where that is dataset.schema) and secret (with seed=null).
training:
  lr: null
  batch_size: null
  local_epochs: null
  local_steps: null
  drop_last: false
  l2: null
  class_weights: null
  average: null
  optimizer: sgd
  momentum: 0
  schedule: constant
  warmup: 0
  augment: null  # crop_flip, or the name of your own function
  augmentations: 1
privacy:
  delta: auto  # a power of ten below one over the training rows, and at most 1e-5
  unit: auto  # person where dataset.person is set, and otherwise row
  clip_norm: null
  accountant: null
  composition: tight
  budgets: {}
  noise_multiplier: null  # if given, epsilon follows from it
  clipping: fixed
  clip_quantile: 0.95
tuned:
  any:
    training: {lr: auto, average: 0.25, batch_size: 256, local_epochs: 1, l2: 0}
    privacy: {clip_norm: 4, accountant: pld}
    algorithm: {weighting: size}
  clipped:
    privacy: {clip_norm: auto}

tracking:
  uri: null  # MLFLOW_TRACKING_URI, or else sqlite:///mlflow.db
  experiment: null  # the preset's name, or else fl_dp
  run_name: null  # else the settings that tell the runs apart
  tags: {}
rerun: false
dry_run: false
skip_unavailable: false

hydra:
  mode: MULTIRUN
  job:
    name: fl_dp
    chdir: false
  run:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}  # two sweeps may start in one second
  sweep:
    dir: ${hydra.run.dir}  # every command is a sweep, so either names its folder
    subdir: .  # anything else gives each job a folder with its settings
