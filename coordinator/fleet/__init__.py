"""The protocol's server, its sessions with gateways, and its broker."""
