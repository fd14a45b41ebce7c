_target_: fl_dp.data.sources.acs_income.AcsIncome
target: income
positive: ">50K"
protected: race
client_column: state  # no feature, under any partition
log_counts: true
