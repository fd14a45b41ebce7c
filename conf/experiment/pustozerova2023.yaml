# @package _global_
# Pustozerova et al. 2023: output perturbation against DP-SGD, for logistic regression.
defaults:
  - override /model: logistic

local_metrics: true
calibration: none
skip_unavailable: true
algorithm:
  weighting: equal
privacy:
  delta: 1e-5
  accountant: rdp
  composition: basic  # the paper adds up ε over the rounds
hydra:
  sweeper:
    params:
      dataset: loan,purchase
      mechanism: dpsgd,output_paper
      nodes: pustozerova2023
      rounds: pustozerova2023
      epsilon: pustozerova2023
      seed: range(5)
    extras:
      - {mechanism: dpsgd, rounds: 5, privacy.composition: tight}  # for claim P4 only
      # The tuned lines of Figure 1. No claim rests on them.
      - mechanism: dpsgd
        nodes: 4
        rounds: 1
        tune: grid
        tune.metric: accuracy
        tune.space.training.lr: "[1e-4,3e-4,1e-3,3e-3,0.01,0.03,0.1,0.3]"
        tune.space.privacy.clip_norm: "[0.5,2,10]"
      - mechanism: output_paper
        nodes: 16
        rounds: 1
        tune: grid
        tune.metric: accuracy
        tune.space.training.lr: "[1e-3,3e-3,0.01,0.03]"
        tune.space.training.l2: "[1e-4,1e-3,0.01,0.1,1,10]"
    baselines:
      - {mechanism: none}
      - {mechanism: none, nodes: 1, rounds: 1, tune: none}
