"""The fleet's review queue: shared incidents, grouped into cases."""
