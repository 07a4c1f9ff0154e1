"""Where incidents go, and in what form."""
