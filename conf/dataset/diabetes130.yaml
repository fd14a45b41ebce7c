_target_: fl_dp.data.sources.diabetes130.Diabetes130
target: readmitted
positive: within 30 days
favourable: no or later
protected: race
person: patient_nbr
drop: [encounter_id, weight]  # an identifier, and a column that 97% of the rows lack
log_counts: true
