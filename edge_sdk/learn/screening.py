"""Finds attacks that were already under way in the traffic to be learned, and sets them aside.

The screening model never saw the site's flows, so it cannot have learned their beacon as normal.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from edge_sdk.detect.bundle import Model
from edge_sdk.detect.detector import Detector
from edge_sdk.flows.batches import chunks, concatenate, in_time_order, select, text_column
from edge_sdk.flows.layout import BENIGN, Batch
from edge_sdk.learn.unlabelled import TrainingRows, cells_of, fit
from edge_sdk.synthetic.attacks import LOGINS, attack_flows
from edge_sdk.synthetic.benign import CLOUD, benign_flows

# Normal traffic that is wrongly set aside raises alerts for good, so one odd flow is not enough:
# nearly all of a host's flows to a service, or to a peer, must look like an attack.
_SURE = 0.9
_FEWEST_FLOWS = 8
_LEAST_SHARE = 0.7
_FLOOD_PACKETS = 25  # count as one flow, because a short burst is not a flood

# Private, link-local, loopback, multicast and broadcast addresses, in their usual spelling.
_INSIDE = re.compile(
    r"(10|127|192\.168|169\.254|172\.(1[6-9]|2\d|3[01])|22[4-9]|23\d|255)\.|f[c-f]\w\w:|::1$"
)


class Suspect(Struct, frozen=True):
    """Flows of one host that were set aside. It names addresses, so it stays at the site."""

    host: str
    looks_like: str
    flows: int
    first: float
    last: float
    peer: str  # the commonest
    peers: int
    service: str  # the commonest, as in `tcp/23`
    services: int


class Screened(NamedTuple):
    runs: list[Batch]  # what is left of each
    set_aside: list[Suspect]  # the most flows first


def screen(
    runs: Sequence[Batch], *, fleet: Model | None = None, trusted: Collection[str] = ()
) -> Screened:
    """Take out what looks like a sustained attack.

    Args:
        fleet: A detector of canonical flows, to run beside the general one.
        trusted: Hosts whose flows are all kept, such as an inventory scanner.
    """
    runs = [run for run in runs if len(run["ts"])]
    if not runs:
        return Screened([], [])
    models = [_general_detector(), *([fleet] if fleet else [])]
    classes = np.concatenate([_confident_classes(run, models) for run in runs])
    flows = concatenate(runs)
    hosts, peers, protos, ports = (
        flows[name].tolist() for name in ("src_ip", "dst_ip", "proto", "dst_port")
    )
    # Devices report to their own servers regularly, in bulk too, and log in each time. What
    # stays inside the site is suspect only as a scan or a flood, or on a port made for logins.
    inside = {peer for peer in set(peers) if _INSIDE.match(peer)}
    internal_routine = np.isin(classes, ("beacon", "exfiltration")) | (
        (classes == "brute force") & ~np.isin(flows["dst_port"], LOGINS)
    )
    # They report to their makers, too, and nothing in a flow tells that from a beacon.
    reports = (classes == "beacon") & np.isin(flows["dst_port"], CLOUD) & (flows["dst_packets"] > 2)
    exempt = (internal_routine & _among(peers, inside)) | reports | _among(hosts, set(trusted))
    flagged = (classes != BENIGN) & ~exempt
    weights = np.where(classes == "flood", np.fmin(flows["src_packets"] / _FLOOD_PACKETS, 1), 1)

    aside = _sustained(list(zip(hosts, protos, ports, strict=True)), flagged, weights)
    aside |= _sustained(list(zip(hosts, peers, strict=True)), flagged, weights)
    kept = np.split(~aside, np.cumsum([len(run["ts"]) for run in runs])[:-1])
    return Screened(list(map(select, runs, kept)), _suspects(select(flows, aside), classes[aside]))


@cache
def _general_detector() -> Model:
    """Trained on generated flows alone, benign and not."""
    hosts = np.arange(600)
    site = {
        "ts": np.repeat(hosts * 7200.0, 20) + np.tile(np.arange(20) * 360.0, len(hosts)),
        "src_ip": np.repeat([f"2001:db8::{n}" if n % 8 == 0 else str(n) for n in hosts], 20),
        "dst_ip": text_column("server", 20 * len(hosts)),
        "proto": text_column("", 20 * len(hosts)),
        "dst_port": np.zeros(20 * len(hosts)),
    }
    site["src_ip"] = site["src_ip"].astype(object)
    replays = []
    for seed in (0, 2):
        benign = benign_flows(site, flows=20_000, seed=seed, lookalikes=True)
        played = in_time_order([benign, attack_flows(site, flows=10_000, seed=seed + 1)])
        replays.append((cells_of(played, settled=seed > 0), played["label"]))
    return fit(TrainingRows(*map(np.concatenate, zip(*replays, strict=True))), seed=0)


def _confident_classes(run: Batch, models: Sequence[Model]) -> NDArray[Any]:
    """Each flow's class where a model is sure of an attack, else benign."""
    classes = text_column(BENIGN, len(run["ts"]))
    for model in models:
        scores = map(Detector(model).score, chunks(run))
        found = np.concatenate([np.where(v.p >= _SURE, v.classes, BENIGN) for v in scores])
        classes = np.where(found != BENIGN, found, classes)
    return classes


def _among(values: Sequence[str], chosen: set[str]) -> NDArray[np.bool_]:
    return np.fromiter(map(chosen.__contains__, values), bool, len(values))


def _numbered(keys: Sequence[object]) -> NDArray[np.intp]:
    """For each key, the place where it first occurs."""
    first: dict[object, int] = {}
    return np.fromiter(map(first.setdefault, keys, range(len(keys))), np.intp, len(keys))


def _sustained(
    keys: Sequence[object], flagged: NDArray[np.bool_], weights: NDArray[Any]
) -> NDArray[np.bool_]:
    """The flows of each key under which enough are flagged."""
    groups = _numbered(keys)
    many = np.bincount(groups, flagged * weights) >= _FEWEST_FLOWS
    most = np.bincount(groups, flagged) >= _LEAST_SHARE * np.bincount(groups)
    return np.asarray((many & most)[groups])


def _suspects(flows: Batch, classes: NDArray[Any]) -> list[Suspect]:
    groups = _numbered(flows["src_ip"].tolist())
    order = groups.argsort(kind="stable")
    suspects = []
    for rows in filter(len, np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)):
        own = select(flows, rows)
        peers = Counter(own["dst_ip"].tolist())
        services = Counter(zip(own["proto"].tolist(), own["dst_port"].tolist(), strict=True))
        kinds = Counter(name for name in classes[rows].tolist() if name != BENIGN)
        proto, port = services.most_common(1)[0][0]
        suspects.append(
            Suspect(
                host=own["src_ip"][0],
                looks_like=", ".join(k for k, n in kinds.most_common() if 8 * n >= kinds.total()),
                flows=len(rows),
                first=float(own["ts"].min()),
                last=float(own["ts"].max()),
                peer=peers.most_common(1)[0][0],
                peers=len(peers),
                service=f"{proto}/{port:.0f}",
                services=len(services),
            )
        )
    return sorted(suspects, key=lambda suspect: -suspect.flows)
