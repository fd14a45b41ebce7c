# @package _global_
# What helps: each method by itself, beside plain FedAvg. Each gets six trials: three rates, by two
# values of its own main setting or, if it has none, of the share of the rounds that are averaged.
defaults:
  - override /model: mlp
  - override /tune: grid

skip_unavailable: true
calibration: none
privacy:
  delta: 1e-6  # below one over the rows, which a client can hold nearly all of
hydra:
  sweeper:
    params:
      dataset: census,adult
      partition: iid,dirichlet
      partition.alpha: 0.1
      epsilon: 1,10
      seed: range(5)
      tune.space.training.lr: "[auto,0.03,0.3]"
      tune.space.training.average: "[0.25,0.6]"
    extras:
      - {algorithm: scaffold, tune.space.training.lr: "[auto,0.01,0.1]"}
      - {algorithm.weighting: "noise,equal", partition: dirichlet}
      - {algorithm.participation: 0.5}
      - algorithm: fedprox
        tune.space.algorithm.rho: "[0.01,0.1]"
        tune.space.training.average: "[0.25]"
      - algorithm: fedavgm
        tune.space.algorithm.momentum: "[0.5,0.8]"
        tune.space.training.average: "[0.25]"
      - algorithm: fedadam
        tune.space.algorithm.server_lr: "[0.01,0.03]"
        tune.space.training.average: "[0.25]"
      - {training.momentum: 0.9, tune.space.training.lr: "[auto,0.003,0.03]"}
      - {training.optimizer: adam, tune.space.training.lr: "[auto,0.001,0.01]"}
      - {model.activation: tanh}
      - {privacy.clipping: automatic, tune.space.training.lr: "[auto,0.1,1]"}
      - privacy.clipping: adaptive
        tune.space.privacy.clip_quantile: "[0.8,0.95]"
        tune.space.training.average: "[0.25]"
      - {training.class_weights: "[1,4]"}
      # Tuning for AUC would turn these down, so their strengths are swept.
      - {algorithm: reweigh}
      - {algorithm: fairfed, algorithm.beta: "0.1,1"}
      - {constraint: "parity,odds"}
      - {decision: "parity,odds"}
      - {constraint: "parity,odds", constraint.slack: "0.005,0.08", partition: iid}
      - {decision: "parity,odds", decision.slack: "0.005,0.08", partition: iid}
    baselines:
      - {mechanism: none}
