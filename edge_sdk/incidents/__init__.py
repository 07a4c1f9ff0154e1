"""From scored flows to incidents: their types, triage, grouping, rules and wording."""
