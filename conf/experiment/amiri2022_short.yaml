# @package _global_
# The first three seeds of Amiri et al. 2022. It keeps all 100 rounds, since with few rounds nearly
# every model predicts one class. The whole preset later skips these jobs.
defaults:
  - amiri2022
tracking:
  experiment: amiri2022
hydra:
  sweeper:
    params:
      seed: range(3)
