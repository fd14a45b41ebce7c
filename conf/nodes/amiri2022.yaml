# @package hydra.sweeper.params
nodes: 1,15
