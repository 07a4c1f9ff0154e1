"""The connection to a broker, and a gateway's protocol client on it."""
