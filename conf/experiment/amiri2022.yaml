# @package _global_
# Amiri et al. 2022: five distributions, by four levels of privacy, by ten seeds.
defaults:
  - override /model: mlp
rounds: 100
calibration: none
algorithm:
  weighting: equal
privacy:
  delta: 1e-6  # below one over the rows, which a client can hold nearly all of
  accountant: rdp
hydra:
  sweeper:
    params:
      partition: iid,dirichlet
      partition.alpha: 100,1,0.1
      epsilon: amiri2022
      seed: range(10)
    baselines:
      - {mechanism: none}
      - {nodes: 1, partition: iid}
      - {nodes: 1, partition: iid, mechanism: none}
