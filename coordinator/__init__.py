"""What runs the fleet: rounds, aggregation and releases."""
