# @package _global_
# The first paper's question on ACS Income, with the states as clients: what each ε costs each race
# and sex, and which remedy works. Every setting gets the same eight trials.
defaults:
  - override /dataset: acs_income
  - override /tune: grid

rounds: 10
calibration: none
privacy:
  delta: 1e-5
hydra:
  sweeper:
    params:
      dataset.protected: race,sex
      epsilon: 0.1,1,10
      seed: range(5)
      tune.space.training.lr: "[auto,0.03,0.15,0.75]"
      tune.space.privacy.clip_norm: "[auto,2]"
    extras:
      - {mechanism: none}
      - {constraint: "parity,odds", epsilon: "0.1,1"}
      - {decision: "parity,odds", epsilon: "0.1,1"}
      - {algorithm: reweigh, epsilon: "0.1,1"}
