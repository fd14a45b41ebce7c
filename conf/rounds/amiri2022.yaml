# @package hydra.sweeper.params
rounds: 100
