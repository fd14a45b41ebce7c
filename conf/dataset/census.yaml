_target_: fl_dp.data.sources.census.Census
target: income
positive: ">50K"
protected: race
log_counts: true
features:
  [age, wage_per_hour, capital_gains, capital_losses, dividends, employer_size, weeks_worked,
   class_of_worker, education, marital_status, major_occupation, sex, tax_status, race]
