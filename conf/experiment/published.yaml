# @package _global_
# Four published results, each in its source's own setting. Choose one with dataset=NAME.
skip_unavailable: true
calibration: none
hydra:
  sweeper:
    parts:
      # FLamby's DP example, with its own noise.
      - &flamby
        dataset: heart
        dataset.scaling: flamby
        mechanism: dpsgd_flamby
        epsilon: 1,5,inf
        model: custom
        model._target_: torch.nn.Linear  # with one logit; model=logistic has one for each class
        model.out_features: 1
        rounds: 15
        training.local_steps: 100
        training.batch_size: 4
        training.lr: 0.001
        training.average: 0
        privacy.clip_norm: 1.1
        privacy.delta: 1e-4
        seed: range(30)
      # The same with the noise that ε = 1 needs; and our defaults, for which ε is proved.
      - {<<: *flamby, mechanism: dpsgd, epsilon: 1}
      - {dataset: heart, model: logistic, epsilon: "1,inf", privacy.delta: 1e-4, seed: range(30)}
      # Opacus's MNIST example. A round is an epoch.
      - dataset: mnist
        model: cnn
        nodes: 1
        rounds: 15
        training.batch_size: 240
        training.lr: 0.25
        training.average: 0
        privacy.noise_multiplier: 1.3
        privacy.clip_norm: 1.5
        seed: range(5)
      # Liu et al.'s schools: one model for all, each school alone, and MR-MTL.
      - dataset: school
        dataset.scaling: by_school
        dataset.split_seed: range(5)
        model: logistic
        algorithm: fedavg,local,mr_mtl
        algorithm.strength: 1
        epsilon: 6
        privacy.delta: 1e-3
        privacy.clip_norm: 1
        privacy.accountant: rdp
        rounds: 200
        training.drop_last: true
        training.lr: 0.01
        training.average: 0
      # DP-FERMI's task, with our constraint at its defaults. Each slack is one of its gaps.
      - dataset: adult
        dataset.drop: "[sex,fnlwgt]"
        dataset.test_fraction: 0.25
        model: logistic
        nodes: 1
        epsilon: 1
        privacy.delta: 7e-10  # one over the square of the training rows
        constraint: none,parity
        constraint.slack: 0.01,0.046,0.098,0.142
        seed: range(15)
