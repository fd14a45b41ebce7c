_target_: fl_dp.methods.output_paper.OutputPaper
tuned:
  any:
    training: {l2: 1e-4}
