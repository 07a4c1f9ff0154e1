"""`fedward evaluate`: the studies, their experiments, and their report."""
