_target_: fl_dp.data.sources.stroke.Stroke
target: DEAD6M  # death at six months; for its time, dataset.target=TD dataset.event=DIED
protected: SEX
# What was known at randomisation. Most other columns give the outcome away.
features: [RDELAY, RCONSC, SEX, AGE, RSLEEP, RATRIAL, RCT, RVISINF, RHEP24, RASP3, RSBP, RDEF1, RDEF2,
  RDEF3, RDEF4, RDEF5, RDEF6, RDEF7, RDEF8, STYPE, RXASP, RXHEP]
log_counts: true
tuned:
  any:
    training: {batch_size: 64}
