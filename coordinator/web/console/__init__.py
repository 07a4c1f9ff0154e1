"""The console: pages for people, behind a login. docs/console.md describes them."""

from coordinator.web.console.site import PATHS, Console

__all__ = ["PATHS", "Console"]
