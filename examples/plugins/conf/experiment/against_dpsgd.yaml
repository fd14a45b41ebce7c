# @package _global_
defaults:
  - override /audit: canary

nodes: 3
rounds: 10
epsilon: 2
audit:
  canaries: 1000
hydra:
  sweeper:
    params:
      mechanism: dpsgd,global_adapt,dp_ftrl
      algorithm: fedavg,low_pass,top_k
