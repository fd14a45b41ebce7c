# Which method is fairest at ε ≤ 3? Run it with: python -m fl_dp examples/study.yaml
name: fairest
dataset: adult  # or your own: {name: table, path: people.csv, target: hired, protected: sex}
dataset.validation_fraction: 0.1  # the winners are chosen on these rows
nodes: 5

# The axes. Every method runs at each combination of them.
epsilon: [1, 3]
partition:
  - iid
  - {name: dirichlet, alpha: 1}
seed: range(5)

methods:
  - name: FedAvg
  - name: Constraint
    constraint: odds
  - name: Thresholds
    decision: odds
  - name: Reweighing
    algorithm: reweigh

baselines:
  - name: No DP
    mechanism: none

report:
  best: equalized_odds_difference
  by: [partition, epsilon]
  limits: ["accuracy>=0.8"]
  columns: [accuracy, equalized_odds_difference]
