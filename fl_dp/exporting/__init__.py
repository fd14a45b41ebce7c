"""`export`: a model that loads without fl_dp, and a statement of what protects its rows."""
