"""Scoring with a released bundle: runtime, decision and explanation."""
