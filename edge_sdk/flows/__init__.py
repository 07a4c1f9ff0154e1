"""Reads files, logs and network interfaces into columnar batches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from edge_sdk.flows.announcements import Announcement
    from edge_sdk.flows.capture import LiveCapture
    from edge_sdk.flows.feed import Feed
    from edge_sdk.flows.flow import Flow, parse_flow, stack_flows, to_batch
    from edge_sdk.flows.follow import LogFollower
    from edge_sdk.flows.labelled import read_labelled
    from edge_sdk.flows.layout import BENIGN, FLOWS, Batch, Layout
    from edge_sdk.flows.names import NameTable
    from edge_sdk.flows.problems import Problem
    from edge_sdk.flows.reader import read_flows
    from edge_sdk.flows.submitted import LookUp
    from edge_sdk.flows.summary import FeedSummary

__all__ = [
    "BENIGN",
    "FLOWS",
    "Announcement",
    "Batch",
    "Feed",
    "FeedSummary",
    "Flow",
    "Layout",
    "LiveCapture",
    "LogFollower",
    "LookUp",
    "NameTable",
    "Problem",
    "parse_flow",
    "read_flows",
    "read_labelled",
    "stack_flows",
    "to_batch",
]

# Loaded on first use, lightest first, so that a program pays only for the readers that it uses.
_HOMES = (
    *("layout", "announcements", "problems", "summary", "flow", "names", "reader"),
    *("submitted", "feed", "labelled", "follow", "capture"),
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if found := getattr(import_module(f"{__name__}.{home}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
