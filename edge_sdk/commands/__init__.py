"""The commands of the base install, one module each."""
