"""When the fleet works, and its work a step at a time."""
