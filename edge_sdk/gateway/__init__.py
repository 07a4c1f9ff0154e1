"""A running gateway. `lifecycle` wires its parts together."""
