"""Turns scored flows into incidents: their types, triage, grouping, rules and wording."""
