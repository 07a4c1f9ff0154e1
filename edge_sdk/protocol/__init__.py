"""Secure aggregation as state machines: bytes in, bytes out."""
