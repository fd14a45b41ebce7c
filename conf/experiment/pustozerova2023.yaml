# @package _global_
# Pustozerova et al. 2023: output perturbation against DP-SGD, for logistic regression.
defaults:
  - override /model: logistic

local_metrics: true
skip_unavailable: true
algorithm:
  weighting: equal
privacy:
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
    baselines:
      - {mechanism: none}
      - {mechanism: none, nodes: 1, rounds: 1}
