"""Input for simulations and benchmarks: labelled files, sensor logs, a console's history."""
