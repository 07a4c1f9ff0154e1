"""Maps a known table's columns to the canonical flow columns that a gateway's sensor gives."""

from collections.abc import Collection
from dataclasses import replace
from importlib.resources import files
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from bench.data.dataset import Dataset, Split
from edge_sdk.features.extract import Extractor, columns_of
from edge_sdk.flows.layout import FLOWS, Batch, Layout

_PROTOCOLS = {"1": "icmp", "6": "tcp", "17": "udp"}

_PACKET_BYTES = {
    f"{side}_packet_bytes": (f"{side}_bytes", f"{side}_packets") for side in ("src", "dst")
}
_NUMBERS, _CATEGORIES = (*FLOWS.numbers, *_PACKET_BYTES), ("proto", "service", "ended")


class _Mapping(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    numbers: dict[str, dict[str, float]] = {}
    proto: str = ""
    dst_port: str = ""
    service: str = ""
    state: str = ""
    ended: dict[str, list[str]] = {}


_MAPPINGS = msgspec.toml.decode(
    (files("bench.evaluation") / "canonical.toml").read_bytes(), type=dict[str, _Mapping]
)


def canonical_columns(data: Dataset) -> tuple[str, ...]:
    """The canonical columns that the data provides. An unknown layout provides none."""
    return tuple(_batch(data.layout, data.test.take(np.arange(0))))


def as_canonical(data: Dataset, columns: Collection[str]) -> Dataset:
    """The same rows and the same split, with these columns alone and no context."""
    numbers, categories, ports = (
        tuple(name for name in names if name in columns)
        for names in (_NUMBERS, _CATEGORIES, ("dst_port",))
    )
    layout = Layout("canonical", numbers, categories, ports, ordered=data.layout.ordered)
    training, test = (
        replace(part, features=Extractor(layout).extract(_batch(data.layout, part)))
        for part in (data.training, data.test)
    )
    return replace(data, layout=layout, training=training, test=test)


def _batch(layout: Layout, part: Split) -> Batch:
    mapping = _MAPPINGS.get(layout.name, _Mapping())
    values = [*part.features.numbers, *part.features.texts]
    given = {_key(c.name): column for c, column in zip(columns_of(layout), values, strict=True)}
    batch: dict[str, NDArray[Any]] = {
        name: np.sum([factor * given[_key(term)] for term, factor in terms.items()], axis=0)
        for name, terms in mapping.numbers.items()
        if all(_key(term) in given for term in terms)
    }
    for name, (size, packets) in _PACKET_BYTES.items():
        if size in batch and packets in batch:
            batch[name] = batch[size] / np.maximum(batch[packets], 1)
    for name, column in ("dst_port", mapping.dst_port), ("service", mapping.service):
        if _key(column) in given:
            batch[name] = given[_key(column)]
    if _key(mapping.proto) in given:
        names = given[_key(mapping.proto)].tolist()
        batch["proto"] = np.array([_PROTOCOLS.get(name, name) for name in names], object)
        if _key(mapping.state) in given:
            words = {state: word for word, states in mapping.ended.items() for state in states}
            ended = [words.get(state, "open") for state in given[_key(mapping.state)].tolist()]
            batch["ended"] = np.where(batch["proto"] == "tcp", np.array(ended, object), "")
    return batch


def _key(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))
