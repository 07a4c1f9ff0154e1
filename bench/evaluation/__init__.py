"""`fedward evaluate`: studies, the runs that they need, and their report."""
