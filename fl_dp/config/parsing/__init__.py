"""From the command line, Python or a study's file to axes: a list of values for each setting."""
