"""The commands that bench adds to `fedward`, one per module."""
