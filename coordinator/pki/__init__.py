"""The fleet's certificate authority, and the broker configuration derived from it."""
