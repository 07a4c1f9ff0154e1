"""Batches to the detector's inputs: context, grid and schema."""
