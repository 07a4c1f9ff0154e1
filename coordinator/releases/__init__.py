"""Which detector the fleet runs, and the operator's policy."""
