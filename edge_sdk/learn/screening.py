"""Finds attacks that were already under way in the traffic to be learned, and sets them aside.

The screening model never saw the site's flows, so it cannot have learned their beacon as normal.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.bundle import Model
from edge_sdk.detect.detector import Detector
from edge_sdk.devices.addresses import PRIVATE_NETWORKS
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.findings import Suspect
from edge_sdk.features.extract import Extractor
from edge_sdk.flows.batches import chunks, number_keys, select, text_column
from edge_sdk.flows.flow import Flow
from edge_sdk.flows.layout import BENIGN, Batch
from edge_sdk.learn.unlabelled import fit, generic_rows, one_stream

GENERAL_DETECTOR = Path(__file__).with_name("screening.model")
"""Trained on generated flows alone. It is shipped, so that every machine screens alike."""

# Normal traffic that is wrongly set aside raises alerts for good, so one odd flow is not enough:
# nearly all of a host's flows to a service, or to a peer, must look like an attack.
_SURE = 0.9
_FEWEST_FLOWS = 8
_LEAST_SHARE = 0.7

_EXAMPLES = 256  # for each host


class Screened(NamedTuple):
    runs: list[Batch]  # what is left of each
    set_aside: list[Suspect]  # the most flows first


def screen(
    runs: Sequence[Batch],
    *,
    fleet: Model | None = None,
    trusted: Collection[str] = (),
    home_networks: Sequence[str] = PRIVATE_NETWORKS,
) -> Screened:
    """Take out what looks like a sustained attack.

    Args:
        fleet: A detector of canonical flows, to run beside the general one.
        trusted: Hosts whose flows are all kept, such as an inventory scanner.
    """
    runs = sorted((run for run in runs if len(run["ts"])), key=lambda run: np.median(run["ts"]))
    if not runs:
        return Screened([], [])
    flows = one_stream(runs)
    models = [Model.decode(GENERAL_DETECTOR.read_bytes()), *([fleet] if fleet else [])]
    classes = _confident_classes(flows, models, home_networks)
    hosts, peers, protos, ports = (
        flows[name].tolist() for name in ("src_ip", "dst_ip", "proto", "dst_port")
    )
    flagged = (classes != BENIGN) & ~np.isin(flows["src_ip"], list(trusted))

    aside = _sustained(list(zip(hosts, protos, ports, strict=True)), flagged)
    aside |= _sustained(list(zip(hosts, peers, strict=True)), flagged)
    kept = np.split(~aside, np.cumsum([len(run["ts"]) for run in runs])[:-1])
    return Screened(list(map(select, runs, kept)), _suspects(select(flows, aside), classes[aside]))


def write_general_detector() -> None:
    """Train it again, after a change to the detector's inputs or to the generated flows."""
    GENERAL_DETECTOR.write_bytes(fit(generic_rows(0, only_newcomers=True), seed=0).encode())


def _confident_classes(
    flows: Batch, models: Sequence[Model], home_networks: Sequence[str]
) -> NDArray[Any]:
    """Each flow's class where a model is sure of an attack, else benign."""
    classes = text_column(BENIGN, len(flows["ts"]))
    for model in models:
        baseline = Baseline(home_networks=home_networks, period_s=np.inf)
        detector, schema = Detector(model), model.schema
        extractor = Extractor(schema.layout, schema.architecture, baseline)
        scores = (detector.judge(extractor.extract(chunk)) for chunk in chunks(flows))
        found = np.concatenate([np.where(v.p >= _SURE, v.classes, BENIGN) for v in scores])
        classes = np.where(found != BENIGN, found, classes)
    return classes


def _sustained(keys: Sequence[object], flagged: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The flows of each key under which enough are flagged."""
    groups = number_keys(iter(keys))
    many = np.bincount(groups, flagged) >= _FEWEST_FLOWS
    most = np.bincount(groups, flagged) >= _LEAST_SHARE * np.bincount(groups)
    return np.asarray((many & most)[groups])


def _suspects(flows: Batch, classes: NDArray[Any]) -> list[Suspect]:
    groups = number_keys(iter(flows["src_ip"]))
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
                examples=_examples(own),
            )
        )
    return sorted(suspects, key=lambda suspect: -suspect.flows)


def _examples(flows: Batch) -> list[Flow]:
    keys = zip(flows["dst_ip"], flows["proto"], flows["dst_port"], strict=True)
    _, rows, counts = np.unique(number_keys(keys), return_index=True, return_counts=True)
    names = [name for name in Flow.__struct_fields__ if name in flows]
    commonest = rows[np.argsort(-counts, kind="stable")[:_EXAMPLES]].tolist()
    return [Flow(**{name: flows[name].item(row) for name in names}) for row in commonest]
