"""The coordinator's one database."""
