"""The detectors' networks, and their export to int8."""
