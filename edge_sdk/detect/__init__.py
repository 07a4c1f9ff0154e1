"""Scores rows with a released bundle: runtime, decision and explanation."""
