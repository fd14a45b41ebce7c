app_name: fl_dp
header: ""
footer: ""
template: |
  fl_dp: what differential privacy costs a federated model, in accuracy and in fairness.

    python -m fl_dp                                  one run, on the bundled census data
    python -m fl_dp -m epsilon=1,10,100              a sweep; finished jobs are skipped
    python -m fl_dp -m partition=dirichlet partition.alpha=0.1,1 'seed=range(5)'
    python -m fl_dp -m experiment=amiri2022          a paper's grid; add --dry-run to list it
    python -m fl_dp dataset=table dataset.path=people.csv dataset.target=hired dataset.protected=sex
    python -m fl_dp study.yaml                       a study's file, and then its report
    python -m fl_dp ui                               MLflow's UI on this store
    python -m fl_dp report NAME [--out DIR]          figures and tables of one experiment
    python -m fl_dp export RUN --out DIR             trains with secret noise, and writes a model to hand over
    python -m fl_dp describe SETTINGS --out DIR      a cohort's table and curves, with secret noise
    python -m fl_dp rerun RUN|NAME [--stored-code]   trains a run or an experiment again, from the store alone
    python -m fl_dp check                            test and time this machine's engines

  Groups (epsilon, nodes and rounds take numbers as well as these named grids):

  $APP_CONFIG_GROUPS
  Other settings:

    seed  calibration=auto|none  device=auto|cpu|cuda  engine=auto|lanes|tensor|opacus  local_metrics  baselines  rerun
    training.lr .batch_size .local_epochs .local_steps .l2 .class_weights
    training.loss .average .optimizer=sgd|adam .momentum  model.hidden .activation=relu|tanh
    algorithm.weighting=size|equal|noise .participation  constraint.slack  decision.slack
    privacy.delta .unit=row|person .clip_norm .accountant=pld|rdp|prv .composition=tight|basic .budgets.CLIENT
    privacy.clipping=fixed|automatic|adaptive .noise_multiplier
    tune.metric .space.KEY=[...] .seed .noise=shared|independent  dataset.validation_fraction
    dataset.task=auto|classification|regression|survival .event .competing .entry .horizons
      .missing .bands.COLUMN
    dataset.schema=held_out|declared|private .person  tracking.uri .experiment .run_name .tags.KEY

  --cfg job prints each job's settings in full, and --config-dir DIR adds your own presets.
