# @package _global_
# The other readings of the partition in Amiri et al. 2022, a chosen threshold, and clipping
# without noise.
defaults:
  - override /model: mlp
rounds: 100
calibration: none
algorithm:
  weighting: size
privacy:
  delta: 1e-6  # below one over the rows, which a client can hold nearly all of
  accountant: rdp
hydra:
  sweeper:
    params:
      partition: iid,dirichlet,dirichlet_mix
      partition.alpha: 100,1,0.1
      epsilon: amiri2022
      seed: range(5)
    extras:
      - {decision: f1, partition: "iid,dirichlet", algorithm.weighting: equal}
    baselines:
      - {mechanism: none}
      - {mechanism: clip_only, partition: "iid,dirichlet", algorithm.weighting: equal, decision: argmax}
