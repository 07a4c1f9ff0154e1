"""Simulation, evaluation, the demo and benchmarks of the shipped code."""
