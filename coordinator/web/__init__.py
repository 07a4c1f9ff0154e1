"""The coordinator's web server."""
