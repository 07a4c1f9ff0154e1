"""Tools that run and measure the shipped code: simulated fleets, attackers and limits."""
