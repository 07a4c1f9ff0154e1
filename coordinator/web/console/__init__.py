"""The web console: one module per page, behind a login."""
