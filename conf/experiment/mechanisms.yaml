# @package _global_
# Every sound mechanism on Loan. Client-level ε protects a client, and is reported apart.
defaults:
  - override /dataset: loan

nodes: 8
rounds: 1
calibration: none
hydra:
  sweeper:
    params:
      model: logistic,svm
      mechanism: dpsgd,output,objective,input
      partition: iid,dirichlet
      partition.alpha: 1,0.1
      epsilon: 1,10,100
      seed: range(5)
    extras:
      - {mechanism: "output,objective", model: logistic, training.l2: "1e-4,1e-2"}
      - {mechanism: client_level, model: logistic, rounds: 20, training.local_epochs: 10}
    baselines:
      - {mechanism: none}
