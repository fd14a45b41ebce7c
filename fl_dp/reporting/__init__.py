"""Results, figures, tables and the verdicts on the papers' claims."""
