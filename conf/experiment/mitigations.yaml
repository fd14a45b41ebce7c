# @package _global_
# What helps on skewed Census clients: each remedy by itself, beside plain FedAvg.
defaults:
  - override /model: mlp
rounds: 50
calibration: none
algorithm:
  weighting: equal
privacy:
  delta: 1e-6  # below one over the rows, which a client can hold nearly all of
hydra:
  sweeper:
    params:
      partition: dirichlet
      partition.alpha: 0.1,1
      epsilon: 1,10
      seed: range(5)
    extras:
      - {algorithm: fedprox}
      - {algorithm: fairfed}
      - {training.class_weights: "[1,4]"}
    baselines:
      - {mechanism: none}
