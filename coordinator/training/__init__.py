"""From masked sums to a detector, and to figures about it."""
