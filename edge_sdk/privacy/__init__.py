"""Differential privacy: the accountant, and the stored budgets of rows and sites."""
