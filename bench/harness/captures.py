"""Clean traffic of real devices, the incidents that it raises, and the attacks caught in it."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.data.overlays import Victim
from edge_sdk.detect.ensemble import Ensemble
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.measures import HOUR
from edge_sdk.errors import InputError
from edge_sdk.flows import Announcement, Batch, Feed
from edge_sdk.flows.batches import chunks, concatenate, select
from edge_sdk.incidents.events import Incident
from edge_sdk.incidents.triage import SitePolicy, Triage
from edge_sdk.learn.alone import learn_baseline

NAMES_AND_MACS = ("dst_name", "named_by", "query", "src_mac", "dst_mac")

_DEVICE_SHARE = 0.002  # of the flows, below which a source is a passer-by
_CHECKED_AFTER = (1, 2, 3, 4, 6, 10, 20, 40, 80, 120, 160, 250, 500)  # an attack's flows
_ALERTING = ("medium", "high", "critical")


class Capture(NamedTuple):
    flows: Batch
    announcements: list[Announcement]

    @classmethod
    def read(cls, path: Path) -> "Capture":
        said: list[Announcement] = []
        if not (batches := list(Feed(on_announcement=said.append).read(path))):
            raise InputError(f"{path}: has no flows")
        return cls(concatenate(batches, fill_missing=True), said)

    @property
    def start(self) -> float:
        return float(self.flows["ts"].min())

    def between(self, start: float, end: float) -> "Capture":
        flows = select(self.flows, (start <= self.flows["ts"]) & (self.flows["ts"] < end))
        return Capture(flows, [each for each in self.announcements if start <= each.ts < end])

    def periods(self, count: int) -> list["Capture"]:
        edges = np.quantile(self.flows["ts"], np.linspace(0, 1, count + 1))
        return [self.between(*edges[n : n + 2]) for n in range(count)]

    def of(self, device: str, *, present: bool = True) -> "Capture":
        """One device's traffic, or else all the others'."""
        is_own = (self.flows["src_ip"] == device) | (self.flows["dst_ip"] == device)
        said = [each for each in self.announcements if (each.address == device) == present]
        return Capture(select(self.flows, is_own == present), said)

    def learned(self) -> Baseline:
        learn_baseline(baseline := Baseline(), [self.flows], self.announcements)
        return baseline


class Catch(NamedTuple):
    """What an attack raised. `flows` and `seconds` are until it was medium or above, at most."""

    noticed: bool = False
    flows: int | None = None
    seconds: float | None = None
    is_intrusion: bool = False


def victims_in(baseline: Baseline, earlier: Batch, later: Batch) -> dict[str, Victim]:
    """The devices that were learned from the earlier flows and are active later, by address."""
    sent = Counter(later["src_ip"].tolist())
    known = {each.address for each in baseline.devices()}
    devices = sorted(each for each in known if sent[each] >= _DEVICE_SHARE * sent.total())
    if not devices:
        raise InputError("no device of the flows to learn from sends any of the later ones")
    return {each: Victim.of(each, earlier, devices[n - 1]) for n, each in enumerate(devices)}


def without(flows: Batch, columns: Sequence[str]) -> Batch:
    return {name: column for name, column in flows.items() if name not in columns}


def days_in(flows: Batch) -> float:
    """The hours in which there are flows, so that a missing day does not count."""
    return len(np.unique(flows["ts"] // HOUR)) / 24


def incidents_of(ensemble: Ensemble, flows: Batch) -> list[Incident]:
    triage = Triage(SitePolicy())
    reports = [it for part in chunks(flows) for it in triage.take(part, ensemble.score(part))]
    return list({each.id: each for each, _ in reports + triage.close_all()}.values())


def catch_of(ensemble: Ensemble, flows: Batch, device: str, false: list[Incident]) -> Catch:
    """An incident that the clean flows raise too counts only if the attack makes it worse."""
    (attack,) = flows["is_attack"].nonzero()
    counts = [n for n in _CHECKED_AFTER if n < len(attack)] + [len(attack)]
    ends = [0, *(attack[n - 1] + 1 for n in counts)]
    anyway = {(each.id, each.severity) for each in false}
    peers = {*flows["dst_ip"][attack], *flows["src_ip"][attack]} - {device}
    triage, catch = Triage(SitePolicy()), Catch()
    for count, (start, end) in zip(counts, pairwise(ends), strict=True):
        parts = chunks(select(flows, slice(start, end)))
        for incident, _ in (it for part in parts for it in triage.take(part, ensemble.score(part))):
            is_its_own = peers & {*incident.peers, *incident.sources} and is_about(incident, device)
            if not is_its_own or (incident.id, incident.severity) in anyway:
                continue
            catch = catch._replace(noticed=True)
            if incident.severity in _ALERTING and catch.flows is None:
                seconds = flows["ts"][end - 1] - flows["ts"][attack[0]]
                catch = catch._replace(flows=count, seconds=float(seconds))
            if incident.action == "intrusion":
                return catch._replace(is_intrusion=True)
    return catch


def is_about(incident: Incident, device: str) -> bool:
    return device in (incident.host, *incident.addresses, *incident.sources)


def shares_of(catches: Sequence[Catch], *, timed: bool = False) -> dict[str, Any]:
    raised = [each for each in catches if each.flows is not None]
    shares: dict[str, Any] = {
        "attacks_noticed": sum(each.noticed for each in catches) / len(catches),
        "attacks_medium_or_above": len(raised) / len(catches),
        "attacks_as_intrusions": sum(each.is_intrusion for each in catches) / len(catches),
    }
    if timed and raised:
        shares["most_flows"] = max(each.flows or 0 for each in raised)
        shares["most_seconds"] = max(each.seconds or 0 for each in raised)
    return shares
