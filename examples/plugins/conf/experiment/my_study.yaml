# @package _global_
defaults:
  - override /dataset: tumours
  - override /mechanism: rounded
  - override /algorithm: root_weighted
  - override /model: logistic
  - override /metrics: with_misses

nodes: 3
rounds: 5
hydra:
  sweeper:
    params:
      epsilon: 1,10
    baselines:
      - {mechanism: none}
