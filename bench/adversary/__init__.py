"""Attacks on a fleet and on its detector, to measure what they withstand."""
