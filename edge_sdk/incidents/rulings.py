"""Applies analysts' answers to later flows, each within its incident's scope."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices.addresses import network_of
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.measures import HOUR
from edge_sdk.flows.layout import Batch
from edge_sdk.incidents.answers import Answer
from edge_sdk.incidents.devices import Directory, among, as_network
from edge_sdk.incidents.events import LISTED, Incident
from edge_sdk.incidents.flagged import Rows, split_by
from edge_sdk.incidents.scope import AnswerScope

_MAX_VOLUMES = 65_536


class Ruling(NamedTuple):
    """An answer, and what it covers."""

    id: str
    answer: Answer
    scope: AnswerScope

    @property
    def reason(self) -> str:
        return f"{self.id} was answered {self.answer.verdict}"


def scope_of(incident: Incident) -> AnswerScope:
    """Version 0.1 stored no scope. Its lists are whole unless they are full."""
    if incident.scope:
        return incident.scope
    flows = ceil(incident.flows / max((incident.last - incident.first) / HOUR, 1))
    largest = max((e.flow.src_bytes + e.flow.dst_bytes for e in incident.examples), default=0)
    return AnswerScope(
        hosts=(incident.host,) if incident.host else (),
        peers=tuple(incident.peers) if len(incident.peers) < LISTED else (),
        ports=tuple(incident.ports) if len(incident.ports) < LISTED else (),
        classes=tuple(incident.classes),
        flows=flows,
        bytes=flows * largest,
    )


def withdrawn(before: Sequence[Ruling], after: Sequence[Ruling]) -> list[AnswerScope]:
    """The scopes that were answered benign, and no longer are."""
    old, new = (
        {each.id: each.scope for each in rulings if each.answer.verdict == "benign"}
        for rulings in (before, after)
    )
    return [scope for id_, scope in old.items() if new.get(id_) != scope and scope.covers_flows]


class Rulings:
    """The answers in force, and how much each has covered this hour. Use it from one thread."""

    def __init__(self) -> None:
        self.all: Sequence[Ruling] = ()
        self._undone: list[AnswerScope] = []
        self._by_host: dict[str, list[Ruling]] = {}
        self._for_any_host: list[Ruling] = []
        self._volumes: dict[tuple[str, str], tuple[float, int, int]] = {}

    def replace(self, rulings: Sequence[Ruling]) -> None:
        self._undone += withdrawn(self.all, rulings)
        self.all, self._by_host, self._for_any_host = rulings, defaultdict(list), []
        for ruling in rulings:
            scope = ruling.scope
            if scope.covers_flows and (scope.every or not scope.hosts):
                self._for_any_host.append(ruling)
            elif scope.covers_flows:
                for host in scope.hosts:
                    self._by_host[host].append(ruling)

    def retract_undone(self, baseline: Baseline, directory: Directory) -> int:
        """Take back from the baseline what it accepted under answers that no longer stand.

        Returns:
            The number of behaviours.
        """
        count = 0
        while self._undone:
            scope = self._undone.pop()
            ends = {*scope.hosts, *scope.peers, *scope.networks}
            ends |= {network_of(end) for end in ends if "/" not in end and as_network(end)}
            for slot in baseline.accepted().tolist():
                device, behaviour, peer, *_ = baseline.describe(slot)
                if not device or (scope.ports and behaviour.port not in scope.ports):
                    continue
                local = baseline.catalogue.devices.by_key.get(behaviour.peer)
                name, *peer_names = map(directory.name_of, filter(None, [device, local]))
                is_host = name in ends or scope.every == "site"
                is_host |= scope.every == "type" and device.type in scope.types
                if is_host and (not scope.peers or ends & {peer, *peer_names}):
                    baseline.retract(slot)
                    count += 1
        return count

    def for_event(self, event: str, today: date) -> Ruling | None:
        """The answer that settles a repeat of something that no flow shows."""
        settled = (r for r in self.all if r.answer.verdict != "attack" and _is_current(r, today))
        return next((ruling for ruling in settled if event in ruling.scope.events), None)

    def matches(self, flows: Batch, today: date) -> Iterator[tuple[Ruling, Rows]]:
        """Each answer with the rows that are in its scope, whatever their volume."""
        if not self.all:
            return
        hosts = self._by_host.keys() & {*flows["host"].tolist(), *flows["alias"].tolist()}
        candidates = {ruling.id: ruling for host in hosts for ruling in self._by_host[host]}
        for ruling in *(candidates[id_] for id_ in sorted(candidates)), *self._for_any_host:
            if _is_current(ruling, today) and len(rows := _in_scope(ruling, flows)):
                yield ruling, rows

    def within_volume(self, ruling: Ruling, flows: Batch, rows: Rows) -> NDArray[np.bool_]:
        """Count these rows, and say which come before the pattern has grown tenfold."""
        if len(self._volumes) > _MAX_VOLUMES:
            self._volumes.clear()
        within, scope = np.zeros(len(flows["ts"]), bool), ruling.scope
        most_flows, most_bytes = scope.hourly_limits
        by_host = bool(scope.hosts or scope.every)
        for part in split_by(flows["host"], rows) if by_host else [rows]:
            key = ruling.id, flows["host"].item(part[0]) if by_host else ""
            began, count, size = self._volumes.get(key, (-np.inf, 0, 0))
            while len(part):
                if flows["clock"][part[0]] - began >= HOUR:
                    began, count, size = flows["clock"].item(part[0]), 0, 0
                hour, part = np.split(part, [flows["clock"][part].searchsorted(began + HOUR)])
                counts = count + np.arange(1, len(hour) + 1)
                sizes = size + (flows["src_bytes"][hour] + flows["dst_bytes"][hour]).cumsum()
                within[hour] = (counts < most_flows) & (sizes < most_bytes)
                count, size = counts.item(-1), sizes.item(-1)
            self._volumes[key] = began, count, size
        return within[rows]


def _is_current(ruling: Ruling, today: date) -> bool:
    return not ruling.answer.until or today <= ruling.answer.until


def _in_scope(ruling: Ruling, flows: Batch) -> Rows:
    scope, hosts = ruling.scope, set(ruling.scope.hosts)
    covered = among(flows["host"], hosts) | among(flows["alias"], hosts)
    if scope.every == "type":
        covered |= among(flows["type"], set(scope.types))
    elif scope.every == "site":
        covered |= ~flows["unknown_source"] & (flows["subject"] == flows["host"])
    elif not hosts:
        covered = flows["unknown_source"]
    (rows,) = covered.nonzero()
    if scope.ports:
        rows = rows[np.isin(flows["dst_port"][rows], scope.ports)]
    if peers := set(scope.peers):
        rows = rows[among(flows["party"][rows], peers) | among(flows["dst_ip"][rows], peers)]
    elif scope.networks:
        networks = np.array(list(map(network_of, flows["dst_ip"][rows].tolist())), object)
        rows = rows[among(networks, set(scope.networks))]
    if scope.classes and not (scope.is_exact and ruling.answer.verdict == "attack"):
        # A stray flow's class means little, and one that is only new has none.
        in_class = among(flows["class"][rows], set(scope.classes))
        matches = np.where(flows["suspected"][rows], in_class, scope.is_exact)
        rows = rows[matches | flows["stray"][rows]]
    return rows
