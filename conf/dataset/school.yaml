_target_: fl_dp.data.sources.school.School
target: score
task: regression
client_column: school
test_fraction: 0.3
tuned:
  any:
    training: {batch_size: 32}
