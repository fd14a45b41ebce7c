# @package _global_
# What each kind of trust buys as the clients grow in number: the stroke trial, dealt at random to
# the second paper's numbers of clients, and as its own countries and hospitals.
defaults:
  - override /dataset: stroke
hydra:
  sweeper:
    params:
      trust: local,secure_sum,server
      epsilon: 0.3,1
      seed: range(5)
    parts:
      - {partition: iid, nodes: pustozerova2023}
      - {partition: column, partition.column: "COUNTRY,HOSPNUM"}
    baselines:
      - {mechanism: none, trust: local, partition: iid, nodes: 1}
