# @package hydra.sweeper.params
epsilon: 0.1,1,10,100,1e3,1e4
