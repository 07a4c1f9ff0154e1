"""Simulation, reports and timings of the shipped code."""
