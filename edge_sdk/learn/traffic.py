"""Choosing which of a site's flows to learn from. The manual shows `select` at this path."""

from edge_sdk.flows.batches import select

__all__ = ["select"]
