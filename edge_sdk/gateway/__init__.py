"""A running gateway, whose parts `lifecycle` assembles."""
