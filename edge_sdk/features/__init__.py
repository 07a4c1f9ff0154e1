"""Turns batches into the detector's inputs: context, grid and schema."""
