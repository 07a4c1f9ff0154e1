"""Differential privacy: the accountant, and the budgets that it is spent from."""
