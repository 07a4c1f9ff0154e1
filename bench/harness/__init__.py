"""Tools that run and measure the shipped code: a stopwatch, a memory limit, simulated links."""
