"""The parts of a running gateway. `edge_sdk.gateway` wires them together."""
