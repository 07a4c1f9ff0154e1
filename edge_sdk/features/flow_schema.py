"""The fixed bins and categories of canonical flows. They hold no value from any site's traffic."""

import numpy as np

from edge_sdk.devices.measures import MEASURES
from edge_sdk.features import grid
from edge_sdk.features.architecture import Architecture
from edge_sdk.features.device_context import VOCABULARIES
from edge_sdk.features.extract import columns_of
from edge_sdk.features.schema import Encoding, Schema
from edge_sdk.flows.layout import FLOWS

# Inputs come in words of eight, so a measure has at most 15 bins beside its flag for missing.
_PACKETS = (0, 1, 2, 4, 8, 14, 25, 50, 100, 200, 500, 1e3, 4e3, 2e4, 1e5, 1e7)
_BYTES = (0, 60, 100, 180, 300, 500, 900, 1600, 3e3, 6e3, 15e3, 5e4, 3e5, 2e6, 2e7, 1e10)
_PACKET_BYTES = (0, 40, 48, 56, 64, 76, 92, 112, 140, 180, 230, 290, 380, 520, 780, 1150, 1500)
_COUNTS = (1, 2, 3, 4, 6, 9, 13, 18, 25, 35, 50, 75, 110, 160, 300, 1000)
_PERCENT = (0, 3, 6, 10, 15, 20, 30, 40, 50, 60, 70, 80, 90, 95, 100)
_SECONDS = (0, 0.1, 1, 2.5, 6, 15, 30, 60, 120, 250, 500, 1200, 3e3, 7e3, 2e4, 86_400)
_DURATIONS = (0, 0.001, 0.01, 0.05, 0.15, 0.4, 0.8, 1.5, 2.5, 4, 8, 20, 45, 120, 360, 1500, 86_400)
_PERIODS = (8, 15, 30, 50, 80, 140, 220, 350, 550, 900, 1500, 2500, 4500, 9e3, 2e4, 86_400)
_SPREADS = (0, 0.01, 0.025, 0.05, 0.09, 0.13, 0.2, 0.3, 0.4, 0.55, 0.7, 0.9, 1.2, 1.5, 2, 5)
_RATES = (0.03, 0.1, 0.16, 0.23, 0.32, 0.46, 0.7, 1, 1.5, 2, 2.8, 4, 7, 12, 17, 70)
_VOLUMES = (0, 2e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.25, 0.6, 2, 5, 10, 20, 50, 500, 3e4)
_REQUESTS = (0, 0.2, 0.4, 0.6, 0.8, 1, 1.25, 1.6, 2, 2.5, 3, 4, 6, 9, 14, 30)
_NAME_LENGTHS = (0, 6, 12, 20, 28, 36, 46, 60, 80, 100, 120, 140, 165, 200, 255)

# Each feature's edges or words, and its value in the reference flow of explanations: one small,
# answered call. The order is that of their mutual information with the label on generated rows.
_FEATURES: dict[str, tuple[tuple[float, ...] | tuple[str, ...], float | str | None]] = {
    "standing": (VOCABULARIES["standing"], "known"),
    "service": (VOCABULARIES["service"], "web"),
    "rate_over_envelope": (_RATES, 0.1),
    "src_packet_bytes": (_PACKET_BYTES, 100),
    "src_bytes": (_BYTES, 600),
    "new_flows_minute": (_COUNTS, 1),
    "new_contacts_minute": ((0, *_COUNTS[:-1]), 0),
    "dst_packet_bytes": (_PACKET_BYTES, 120),
    "sent_over_envelope": (_VOLUMES, 0.002),
    "irregularity": (_SPREADS, None),
    "flows_minute": (_COUNTS, 1),
    "flows_hour": (_COUNTS, 2),
    "size_variation": (_SPREADS, 0),
    "sent_hour": (_BYTES, 1200),
    "new_failed_share": (_PERCENT, 0),
    "dst_bytes": (_BYTES, 600),
    "unknown_sources_minute": (_COUNTS, None),
    "new_contacts_hour": ((0, *_COUNTS[:-1]), 0),
    "received_over_envelope": (_VOLUMES, 0.0003),
    "size_mismatch": ((0, 1, 2), None),
    "novelty": (VOCABULARIES["novelty"], "nothing"),
    "direction": (VOCABULARIES["direction"], "to the Internet"),
    "src_packets": (_PACKETS, 6),
    "naming": (VOCABULARIES["naming"], "not needed"),
    "since_last_flow": (_SECONDS, 300),
    "sent_total": (_BYTES, 1200),
    "failed_share": (_PERCENT, 0),
    "proto": (("tcp", "udp", "icmp"), "tcp"),
    "flows_total": (_COUNTS, 2),
    "dst_packets": (_PACKETS, 5),
    "request_over_usual": (_REQUESTS, None),
    "duration": (_DURATIONS, 0.5),
    "period": (_PERIODS, None),
    "query_length": (_NAME_LENGTHS, 0),
    "calls": (_COUNTS, 1),
    "age": (_SECONDS, 5),
}


def flow_schema(architecture: Architecture = Architecture()) -> Schema:
    """With `architecture.features`, the most informative ones. The very best come last."""
    columns = [column.name for column in columns_of(FLOWS)]
    names = list(_FEATURES)[: architecture.features][::-1]
    return Schema(FLOWS, tuple(_encoding(columns.index(n), n) for n in names), architecture)


def _encoding(column: int, name: str) -> Encoding:
    values, usual = _FEATURES[name]
    if isinstance(usual, str):
        flags = tuple(dict.fromkeys(map(grid.text_cell, values)))
        return Encoding(column, (), flags, grid.text_cell(usual), usual)
    baseline, *edges = grid.number_cells(np.array([usual, *values], np.float64)).tolist()
    flags = (grid.MISSING,) if name in MEASURES else ()  # a measure may not apply to a flow
    return Encoding(column, tuple(edges), flags, baseline, usual)
