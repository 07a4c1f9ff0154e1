"""The fleet's protocol, as state machines that take bytes and the time and return bytes."""
