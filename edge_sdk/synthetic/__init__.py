"""Generates attacks and benign flows, to train on where there are no labels."""
