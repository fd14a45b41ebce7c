# @package hydra.sweeper.params
rounds: 1,5
