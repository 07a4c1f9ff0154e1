"""Templates and charts, shared by the console and the reports."""
