# @package hydra.sweeper.params
epsilon: 1,10,100
