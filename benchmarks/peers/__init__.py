"""Whole studies, run by fl_dp and by the libraries that researchers would otherwise use."""
