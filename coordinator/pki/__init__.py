"""The fleet's certificate authority, and a broker configuration that follows it."""
