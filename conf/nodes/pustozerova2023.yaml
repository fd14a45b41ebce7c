# @package hydra.sweeper.params
nodes: 2,4,8,16,32
