"""A simulation's report: its JSON format, its scores and its HTML page."""
