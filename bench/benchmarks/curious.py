"""Measure what a coordinator learns of single gateways by comparing every sum that it is handed.

It follows the protocol, whose masks change no sum and are left out. Gateways join, leave and drop
out. Each gives the same synthetic answer every time, which is the easiest case to attack. A table
has ports among its columns; a sensor's flows are encoded as a gateway encodes them.
"""

from collections.abc import Sequence
from functools import cache
from random import Random
from typing import NamedTuple, Protocol

import click
import numpy as np
from numpy.typing import NDArray

from bench.benchmarks._command import Results, benchmark
from bench.harness.unmasked_fleet import UnmaskedFleet
from bench.ward import ward_flows
from edge_sdk.features.encoder import encoder_for
from edge_sdk.features.extract import Extractor
from edge_sdk.features.flow_schema import flow_schema
from edge_sdk.features.grid import Cells
from edge_sdk.flows import BENIGN, FLOWS, Batch
from edge_sdk.flows.batches import select
from edge_sdk.learn.rows import in_blocks
from edge_sdk.learn.unlabelled import generic_rows
from edge_sdk.protocol.messages import MIN_BATCH
from edge_sdk.protocol.tasks import Contribution, GroupSum, Task

_CHURN, _LOSS = 0.2, 0.1  # the chance of a join, and of a leave, in a run; of a dropout in a round
_TRAINING_ROUNDS = 4
_WEIGHT, _ATTACKS, _OUTLIER, _PORTS = range(4)  # places in a survey's counts
_OWN_FLOWS, _FIRST_PORT = 20, 40_000
_OUTLYING_FLOW = {"duration": 80_000, "src_bytes": 7 * 10**9, "src_packets": 5 * 10**6}


@benchmark("curious", __doc__)
@click.option(
    "--gateways",
    "sizes",
    type=click.IntRange(3, 300),
    multiple=True,
    default=(3, 4, 11, 23, 100),
    help="Repeat for several.",
)
@click.option("--runs", type=click.IntRange(1, 1000), default=100)
@click.option("--seed", type=click.IntRange(0), default=0)
def command(sizes: tuple[int, ...], runs: int, seed: int) -> Results:
    return {f"{size}_gateways": compare(size, runs=runs, seed=seed) for size in sizes}


def compare(gateways: int, *, runs: int, seed: int) -> Results:
    sites = _Sites(gateways + runs, seed)
    fleets: dict[str, _Fleet] = {
        "without_batches": _Unbatched(sites, seed),
        "with_batches": _Batched(sites, seed, revokes=False),
        "with_batches_and_leavers_revoked": _Batched(sites, seed, revokes=True),
    }
    return {
        name: _attack(_history(fleet, sites, gateways, runs, seed), sites)
        for name, fleet in fleets.items()
    }


class _Sites:
    """Each site's weight, count of attacks and own rare port. The first has an outlying flow.

    Attributes:
        sensors: For each kind of gateway, the detector's inputs that each site's rows turn on.
    """

    def __init__(self, count: int, seed: int) -> None:
        self.names = [f"site-{number}" for number in range(count)]
        amounts = np.random.default_rng(seed).integers(1, 10**6, (count, _OUTLIER))
        self.counts = np.hstack([amounts, np.eye(count, 1, dtype=int), np.eye(count, dtype=int)])
        self.survey = Task("survey", b"", counts_size=_PORTS + count)
        self.train = Task("train", b"", counts_size=_OUTLIER)
        own = np.array([_inputs_on(_own_rows(number)) for number in range(count)])
        self.sensors = {kind: own | common for kind, common in _common_inputs().items()}

    def answer(self, name: str, task: Task) -> Contribution:
        return Contribution(self.counts[self.names.index(name), : task.counts_size])


def _own_rows(site: int) -> Cells:
    """The same calls at every site, but to a port of its own. The first has the outlying flow."""
    flows = select(_ward(), slice(_OWN_FLOWS))
    flows["dst_port"] = np.full(_OWN_FLOWS, _FIRST_PORT + site)
    for name, value in _OUTLYING_FLOW.items() if site == 0 else ():
        flows[name] = np.append(flows[name][:-1], value)
    return Extractor(FLOWS).extract(flows).cells


@cache
def _ward() -> Batch:
    return ward_flows(4000)


@cache
def _common_inputs() -> dict[str, NDArray[np.bool_]]:
    """Without labelled files, a gateway also trains on generated traffic and attacks.

    These labelled files hold only benign flows, among which an outlier stands out most.
    """
    ward = _inputs_on(Extractor(FLOWS).extract(_ward()).cells[_ward()["label"] == BENIGN])
    return {"unlabelled": ward | _inputs_on(generic_rows(0).cells), "labelled": ward}


def _inputs_on(cells: Cells) -> NDArray[np.bool_]:
    """An update can move only these inputs' weights."""
    encode = encoder_for(flow_schema()).encode
    return np.asarray(np.any([encode(block).any(0) for block in in_blocks(cells)], axis=0))


class _Fleet(Protocol):
    def join(self, name: str) -> None: ...
    def leave(self, name: str) -> None: ...
    def sums(self, task: Task) -> list[GroupSum]: ...


class _Batched:
    """The coordinator's own batches. A training round invites five batches."""

    def __init__(self, sites: _Sites, seed: int, *, revokes: bool) -> None:
        self._sites, self._revokes = sites, revokes
        self._fleet, self._chance = UnmaskedFleet([], loss=_LOSS, seed=seed), Random(seed)

    def join(self, name: str) -> None:
        self._fleet.workers[name] = lambda task: self._sites.answer(name, task)

    def leave(self, name: str) -> None:
        del self._fleet.workers[name]
        if self._revokes:
            self._fleet.revoked.add(name)

    def sums(self, task: Task) -> list[GroupSum]:
        def five(batches: list[list[str]]) -> list[list[str]]:
            return self._chance.sample(batches, min(len(batches), 5))

        choose = five if task.kind == "train" else None
        return self._fleet.run(task, self._fleet.names, group_size=MIN_BATCH, choose=choose).groups


class _Unbatched:
    """Groups of up to 20 are drawn for each task from those who answer, and ten gateways train.

    No gateway would accept such rosters, so the sums are computed directly.
    """

    def __init__(self, sites: _Sites, seed: int) -> None:
        self._sites, self._chance = sites, Random(seed)
        self._names: list[str] = []

    def join(self, name: str) -> None:
        self._names.append(name)

    def leave(self, name: str) -> None:
        self._names.remove(name)

    def sums(self, task: Task) -> list[GroupSum]:
        self._chance.shuffle(self._names)
        invited = self._names[:10] if task.kind == "train" else self._names
        present = [name for name in invited if self._chance.random() >= _LOSS]
        count = -(-len(present) // 20) if len(present) >= MIN_BATCH else 0
        return [self._sum(task, present[first::count]) for first in range(count)]

    def _sum(self, task: Task, names: list[str]) -> GroupSum:
        answers = [self._sites.answer(name, task) for name in names]
        counts = np.sum([each.counts for each in answers], axis=0)
        return GroupSum(tuple(names), counts, np.empty(0, np.float32), 0)


class _History(NamedTuple):
    surveys: list[GroupSum]
    updates: list[GroupSum]
    enrolled: int


def _history(fleet: _Fleet, sites: _Sites, gateways: int, runs: int, seed: int) -> _History:
    chance, newcomers = Random(seed), iter(sites.names)
    present = [next(newcomers) for _ in range(gateways)]
    for name in present:
        fleet.join(name)
    surveys, updates, enrolled = [], [], gateways
    for _ in range(runs):
        surveys += fleet.sums(sites.survey)
        for _ in range(_TRAINING_ROUNDS):
            updates += fleet.sums(sites.train)
        if chance.random() < _CHURN and len(present) <= gateways:
            present.append(next(newcomers))
            fleet.join(present[-1])
            enrolled += 1
        if chance.random() < _CHURN and len(present) >= gateways:
            fleet.leave(present.pop(chance.randrange(len(present))))
    return _History(surveys, updates, enrolled)


def _attack(history: _History, sites: _Sites) -> Results:
    """How many gateways each attack succeeds against, checked against the truth."""
    surveys, updates, names = history.surveys, history.updates, sites.names
    everything = surveys + updates
    in_surveys, in_updates, in_any = (
        _memberships(it, names) for it in (surveys, updates, everything)
    )
    surveyed = np.reshape([each.counts for each in surveys], (-1, sites.counts.shape[1]))
    ports, outlier = sites.counts[:, _PORTS:] > 0, sites.counts[:, [_OUTLIER]] > 0
    amounts = np.reshape([each.counts[:_OUTLIER] for each in everything], (-1, _OUTLIER))
    return {
        "gateways_enrolled": history.enrolled,
        "gateways_summed": int(in_any.any(0).sum()),
        "sums": len(everything),
        "vectors_recovered": _solved(in_surveys, surveyed, sites.counts),
        "weights_and_counts_recovered": _solved(in_any, amounts, sites.counts[:, :_OUTLIER]),
        "tables": {
            "ports_traced_from_updates": len(_traced(in_updates, ports)),
            "ports_traced_from_surveys": len(_traced(in_surveys, ports)),
            "outlier_seen": bool(surveyed[:, _OUTLIER].any()),
            "outlier_traced": bool(_traced(in_surveys, outlier)),
        },
    } | {f"{kind}_sensors": _attack_inputs(in_updates, on) for kind, on in sites.sensors.items()}


def _attack_inputs(memberships: NDArray[np.bool_], on: NDArray[np.bool_]) -> Results:
    """A sensor's values show only as weights that stand still in the sums without its site."""
    traced = _traced(memberships, on)
    return {
        "ports_traced": len(traced - {0}),
        "outlier_seen": bool((on[0] & ~on[1:].any(0)).any() and memberships[:, 0].any()),
        "outlier_traced": 0 in traced,
    }


def _memberships(sums: Sequence[GroupSum], names: Sequence[str]) -> NDArray[np.bool_]:
    rows = [[name in each.members for name in names] for each in sums]
    return np.array(rows, bool).reshape(-1, len(names))


def _solved(
    memberships: NDArray[np.bool_], sums: NDArray[np.int64], truth: NDArray[np.int64]
) -> int:
    """Solve for every gateway's values at once, which covers every subtraction of sums."""
    estimate = np.linalg.lstsq(memberships.astype(float), sums, rcond=None)[0]
    return int((np.rint(estimate) == truth).all(1).sum())


def _traced(memberships: NDArray[np.bool_], has: NDArray[np.bool_]) -> set[int]:
    """The gateways that are in exactly the sums that show some value, and that alone have it.

    A survey shows a value as a count, and an update as weights that have moved.

    Args:
        has: For each gateway, the values that it has.
    """
    owners = set()
    for holders in has.T[has.sum(0) == 1]:
        seen, owner = memberships[:, holders], int(holders.argmax())
        if seen.any() and np.flatnonzero((memberships == seen).all(0)).tolist() == [owner]:
            owners.add(owner)
    return owners
