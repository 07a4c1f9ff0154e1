"""Builds training rows from unlabelled traffic and generated attacks, and fits a model to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.detect.bundle import Model
from edge_sdk.devices.addresses import PRIVATE_NETWORKS, HomeNetworks, Scope
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.behaviours import Naming, Novelty, Standing, is_new
from edge_sdk.devices.services import ADMINISTRATION, ALWAYS_REGULAR, SERVICE_KINDS
from edge_sdk.errors import InputError
from edge_sdk.features.architecture import Architecture
from edge_sdk.features.encoder import Encoder
from edge_sdk.features.extract import Extractor, columns_of
from edge_sdk.features.flow_schema import flow_schema
from edge_sdk.features.grid import VALUES, Cells, number_cells
from edge_sdk.flows.batches import chunks, concatenate, number_keys, select, text_column
from edge_sdk.flows.layout import BENIGN, FLOWS, Batch
from edge_sdk.learn.fedprox import train_centrally
from edge_sdk.learn.rows import OTHER, Rows, label_indexes
from edge_sdk.models.export import export_graph
from edge_sdk.models.networks import network_for
from edge_sdk.synthetic import site
from edge_sdk.synthetic.scenarios import LEARNED, UNLEARNED, Scenario
from edge_sdk.synthetic.staging import stage

GENERATED = tuple(dict.fromkeys(each.label for each in LEARNED if each.label != BENIGN))
"""The classes of generated attacks."""

CLASSES = (BENIGN, *GENERATED, OTHER)
"""A fleet's classes, unless it chooses its own."""

MIN_FLOWS = 10

_MOST_FLOWS = 120_000  # of a larger site, some devices are left out
_EPISODE_ROWS = 5  # samples of many episodes teach more than a few whole ones
_OWN_ROWS = 2_500  # from each replay of ordinary traffic
_LEARNED_SHARES = (0.15, 0.5)  # of the flows, after which a replay's baseline begins to judge
_REGULAR = 0.6  # the standard deviation of the logarithm of the time between calls
_ADMINISTRATION = [SERVICE_KINDS.index(kind) for kind in ADMINISTRATION]
# An attack's flows are labelled benign while a count is under this share of what shows it.
_TOO_FEW = {"calls": 0.7, "flows_minute": 0.3, "new_contacts_hour": 0.4, "flows_total": 0.3}
_SMALL_BYTES = 2e5
_PROLONGED_SHARE, _MOST_PROLONGED = 0.35, 300
_MOST_USUAL_CALLS = 1500.0  # per hour
_WIDEST_ENVELOPE = 300.0  # times the staged device's
_UNLEARNED = (Standing.NEW, Standing.ROAMING)
_COLUMNS = [column.name for column in columns_of(FLOWS)]
_GROWING_WITH_TIME = ("calls", "flows_total", "sent_total", "age")
_GROWING_WITH_RATE = (
    *("flows_minute", "flows_hour", "sent_hour", "rate_over_envelope", "sent_over_envelope"),
    *("new_contacts_minute", "new_contacts_hour", "new_flows_minute", "unknown_sources_minute"),
    "received_over_envelope",
)
_NAME_COLUMNS = ("dst_name", "named_by", "query")

_SCHEDULE = ((3000, 4e-3), (1300, 1e-3), (700, 2e-4))  # steps, and their rate
_SCHEDULE_ROWS = 50_000  # more rows get more steps


class TrainingRows(NamedTuple):
    """Rows as a `Site` takes them: `Site(FLOWS, *labelled)`."""

    cells: Cells
    labels: NDArray[Any]  # class names


def training_rows(
    runs: Sequence[Batch],
    *,
    seed: int = 0,
    architecture: Architecture = Architecture(),
    home_networks: Sequence[str] = PRIVATE_NETWORKS,
) -> TrainingRows:
    """About 70,000 rows that take the site's flows as benign, among generated attacks.

    The rows of one episode lie together, so that holding out the last rows leaks none.

    Args:
        runs: Stretches of canonical flows, each unbroken and in the order that it came. Labels
            are ignored. `screen` them first if the site may be infected.

    Raises:
        InputError: There are fewer than `MIN_FLOWS` flows.
    """
    require_enough_flows(runs)
    rng = np.random.default_rng(seed)
    own = _some_devices(one_stream(runs), rng)
    replay = _Replay(architecture, [*home_networks, site.NETWORK], rng)
    generic = site.generic_site(rng)
    generic["ts"] += own["ts"].max()
    for share in _LEARNED_SHARES:
        replay.ordinary(own, share)
    if any(own["dst_name"]):
        replay.ordinary(
            {n: c for n, c in own.items() if n not in _NAME_COLUMNS}, _LEARNED_SHARES[0]
        )
    everything = one_stream([own, generic])
    del own
    replay.scenarios(everything, newcomers=False, times=2)
    del everything
    replay.scenarios(one_stream([generic]), newcomers=True)
    return replay.rows()


def generic_rows(seed: int, *, only_newcomers: bool = False) -> TrainingRows:
    """As `training_rows`, but from generic devices alone, so that they tell nothing of a site."""
    rng = np.random.default_rng(seed)
    replay = _Replay(Architecture(), PRIVATE_NETWORKS, rng)
    generic = one_stream([site.generic_site(rng)])
    replay.scenarios(generic, newcomers=True, times=2 if only_newcomers else 1)
    if not only_newcomers:
        replay.scenarios(generic, newcomers=False)
    return replay.rows()


def against_own_baseline(
    labelled: Batch, architecture: Architecture, home_networks: Sequence[str]
) -> TrainingRows:
    """Labelled flows as a gateway would see them after learning the benign ones.

    A short file is otherwise seen only as by a gateway on its first day.
    """
    baseline = Baseline(home_networks=home_networks, period_s=np.inf)
    for chunk in chunks(labelled):
        baseline.assess(select(chunk, chunk["label"] == BENIGN))
    baseline.end_learning()
    return labelled_rows(labelled, Extractor(FLOWS, architecture, baseline))


def labelled_rows(labelled: Batch, extractor: Extractor) -> TrainingRows:
    """A row for each flow."""
    cells = [extractor.extract(chunk).cells for chunk in chunks(labelled)]
    return TrainingRows(np.vstack(cells), labelled["label"])


def require_enough_flows(runs: Sequence[Batch]) -> None:
    if (count := sum(len(run["ts"]) for run in runs)) < MIN_FLOWS:
        raise InputError(f"learning needs at least {MIN_FLOWS} ordinary flows, got {count}")


def one_stream(runs: Sequence[Batch]) -> Batch:
    """The runs by their start, as one batch that has a `dst_name`."""
    runs = sorted((run for run in runs if len(run["ts"])), key=lambda run: np.median(run["ts"]))
    blanks = [{"row": np.arange(n := len(r["ts"])), "dst_name": text_column("", n)} for r in runs]
    texts = {name for run in runs for name, column in run.items() if column.dtype == object}
    kept = texts | set.intersection(*map(set, runs))
    return concatenate(
        [b | {n: c for n, c in r.items() if n in kept} for b, r in zip(blanks, runs, strict=True)],
        fill_missing=True,
    )


def _some_devices(flows: Batch, rng: np.random.Generator) -> Batch:
    """Whole histories of some hosts teach more than fragments of all."""
    if len(flows["ts"]) <= _MOST_FLOWS:
        return flows
    hosts = number_keys(iter(flows["src_ip"]))
    counts = np.bincount(hosts)
    order = rng.permutation(len(counts))
    before = counts.clip(max=_MOST_FLOWS // 4)[order].cumsum()
    (rows,) = np.isin(hosts, order[before <= _MOST_FLOWS]).nonzero()
    return select(flows, rows[_ranks(hosts[rows]) < _MOST_FLOWS // 4])


def _ranks(groups: NDArray[Any], keys: NDArray[Any] | None = None) -> NDArray[np.intp]:
    """Each row's place within its group: by `keys`, or else in order."""
    order = groups.argsort(kind="stable") if keys is None else np.lexsort((keys, groups))
    ranks = np.empty(len(order), np.intp)
    ranks[order] = np.arange(len(order)) - groups[order].searchsorted(groups[order])
    return ranks


class _Replay:
    """Plays flows through a new baseline, as a gateway would see them, and keeps some rows."""

    def __init__(
        self, architecture: Architecture, home_networks: Sequence[str], rng: np.random.Generator
    ) -> None:
        self._architecture, self._home_networks, self._rng = architecture, home_networks, rng
        self._parts: list[tuple[NDArray[np.float64], Cells, NDArray[Any]]] = []

    def rows(self) -> TrainingRows:
        places, cells, labels = map(np.concatenate, zip(*self._parts, strict=True))
        order = places.argsort(kind="stable")
        return TrainingRows(cells[order], labels[order])

    def ordinary(self, flows: Batch, learned_share: float) -> None:
        """The later flows show what is new in the site's own traffic, and yet harmless."""
        cut = max(round(learned_share * len(flows["ts"])), 1)
        extractor, baseline = self._learn(select(flows, slice(cut)))
        baseline.end_learning()
        if cut < len(flows["ts"]):
            self._keep_ordinary(self._play(extractor, select(flows, slice(cut, None))))

    def scenarios(self, ordinary: Batch, *, newcomers: bool, times: int = 1) -> None:
        scenarios = times * (UNLEARNED if newcomers else LEARNED)
        extractor, baseline = self._learn(ordinary)
        if not newcomers:
            baseline.end_learning()
        home, scopes = HomeNetworks(self._home_networks), {}
        for address in {*ordinary["src_ip"], *ordinary["dst_ip"]}:
            scopes[address] = home.scope(address)
        src, dst = (np.array([*map(scopes.get, ordinary[n])]) for n in ("src_ip", "dst_ip"))
        opened = (src == Scope.LOCAL) & (dst != Scope.GROUP)
        own = ordinary | {"is_local": dst == Scope.LOCAL}
        own = own if opened.all() else select(own, opened)
        del src, dst

        catalogue = baseline.catalogue
        devices, behaviours = set(catalogue.devices.by_slot.values()), set(catalogue.behaviours)
        for scenario, staged in stage(scenarios, own, self._rng, newcomers=newcomers):
            played = self._play(extractor, staged, *scenario.least, *scenario.most)
            self._keep_staged(scenario, played, staged["episode"])
            del played, staged  # before the next ones are made
            # What the episodes added would fill memory, and become part of later ones' baselines.
            for slot in catalogue.behaviours.keys() - behaviours:
                owner = catalogue.devices.by_slot[catalogue.table.rows["device"][slot]]
                catalogue.drop(owner, [catalogue.behaviours[slot]])
            for device in set(catalogue.devices.by_slot.values()) - devices:
                baseline.forget(device)

    def _keep_staged(self, scenario: Scenario, played: Batch, episodes: NDArray[Any]) -> None:
        kept, too_few = np.ones(len(episodes), bool), np.zeros(len(episodes), bool)
        for name, least in scenario.least.items():
            kept &= played[name] >= least
            if name in _TOO_FEW and scenario.label != BENIGN:
                too_few |= played[name] <= _TOO_FEW[name] * least
        for name, most in scenario.most.items():
            kept &= ~(played[name] > most)  # a missing value is within it
        if scenario.label != BENIGN:
            kept &= ~(played["familiar"] | (_is_like_a_move(played) & (scenario.label == "beacon")))
        else:  # a first session with such a service is what remote access looks like
            is_first = is_new(played["standing"]) & (played["novelty"] >= Novelty.SERVICE)
            kept &= ~(is_first & np.isin(played["kind"], _ADMINISTRATION))
        # Only the count tells these from the flows that follow, so the detector must learn it.
        too_few &= ~np.isin(played["kind"], _ADMINISTRATION) & (played["naming"] != Naming.FORGED)
        too_few &= played["sent_total"] < _SMALL_BYTES

        (rows,) = (kept | too_few).nonzero()
        groups = 2 * episodes[rows] + too_few[rows]
        # An episode's first telling flows decide how soon it is caught, so they are favoured.
        keys = np.log1p(_ranks(groups)) + self._rng.normal(0, 2, len(rows))
        rows = rows[_ranks(groups, keys) < np.where(too_few[rows], 1, _EPISODE_ROWS)]
        labels = np.array([scenario.label, BENIGN], object)[too_few[rows].astype(np.intp)]
        cells = played["cells"][rows]
        if scenario.label != BENIGN:
            _prolong(
                cells,
                scenario,
                self._rng.random(len(rows)) < _PROLONGED_SHARE * kept[rows],
                self._rng,
            )
        standing = played["standing"][rows]
        if scenario.label != "flood":
            is_learned = np.isin(standing, (Standing.KNOWN, Standing.OUTSIDE))
            _add_usual_calls(cells, _half(is_learned, self._rng), self._rng)
        _widen_envelopes(cells, _half(np.isin(standing, _UNLEARNED), self._rng), self._rng)
        # The golden ratio spreads each scenario's episodes evenly among all the rows.
        self._parts.append((episodes[rows] * 0.618_034 % 1, cells, labels))

    def _learn(self, flows: Batch) -> tuple[Extractor, Baseline]:
        baseline = Baseline(home_networks=self._home_networks, period_s=np.inf)
        extractor = Extractor(FLOWS, self._architecture, baseline)
        self._keep_ordinary(self._play(extractor, flows))
        return extractor, baseline

    def _play(self, extractor: Extractor, flows: Batch, *more: str) -> Batch:
        """The flows' cells and standing, and the values of a few features."""
        wanted = {"calls", "irregularity", "size_mismatch", "sent_total", *more}

        def play(chunk: Batch) -> Batch:
            cells, numbers, _, assessment = extractor.extract(chunk)
            assert assessment
            behaviours = assessment.measured.rows
            return (
                {n: row.astype(np.float32) for n, row in zip(_COLUMNS, numbers) if n in wanted}  # noqa: B905
                | {"cells": cells, "familiar": assessment.familiar, "slot": assessment.slots}
                | {"standing": assessment.standing}
                | {
                    name: behaviours[name].copy()
                    for name in ("naming", "kind", "direction", "novelty")
                }
            )

        return concatenate([play(chunk) for chunk in chunks(flows)])

    def _keep_ordinary(self, played: Batch) -> None:
        """A behaviour seen once a day is kept beside one seen every second."""
        groups = played["slot"] * len(Standing) + played["standing"]
        luck = self._rng.random(len(groups))
        ranks = _ranks(groups, luck)
        rows = np.sort((ranks + luck).argsort()[:_OWN_ROWS])
        # A harmless new server that is called regularly cannot be told from a beacon, and must
        # not teach that beacons are harmless.
        unlearned = np.isin(played["standing"], _UNLEARNED)
        regular = (played["irregularity"] < _REGULAR) & (played["direction"] == Scope.INTERNET)
        regular |= (played["naming"] > Naming.LOOKED_UP) & (played["calls"] > 2)
        ambiguous = unlearned & regular & ~_is_like_a_move(played)
        ambiguous &= ~np.isin(played["kind"], ALWAYS_REGULAR)
        rows = rows[~(ambiguous | (unlearned & (ranks >= 5 * _EPISODE_ROWS)))[rows]]
        labels = text_column(BENIGN, len(rows))
        self._parts.append((rows / len(groups), played["cells"][rows], labels))


def _prolong(
    cells: Cells, scenario: Scenario, chosen: NDArray[np.bool_], rng: np.random.Generator
) -> None:
    """Multiply the counts of some rows, as if their attack had gone on far longer.

    Staging millions of flows would take too long, and without such rows a detector may take the
    largest attacks for harmless.
    """
    growing = {*_GROWING_WITH_TIME, *(() if scenario.label == "beacon" else _GROWING_WITH_RATE)}
    factors = np.exp(rng.uniform(0, np.log(_MOST_PROLONGED), len(cells)))
    for index, name in enumerate(_COLUMNS):
        if name in growing:
            values = VALUES[cells[:, index]]
            rows = chosen & (values > 2)  # what stays at one or two is not what the attack adds to
            cells[rows, index] = number_cells(values[rows] * factors[rows])


def _half(suits: NDArray[np.bool_], rng: np.random.Generator) -> NDArray[np.intp]:
    (rows,) = suits.nonzero()
    return rows[rng.random(len(rows)) < 0.5]


def _widen_envelopes(cells: Cells, rows: NDArray[np.intp], rng: np.random.Generator) -> None:
    """Make rows of new peers as they would be at a device that sends far more, such as a camera."""
    for name in "sent_over_envelope", "received_over_envelope":
        index = _COLUMNS.index(name)
        values = VALUES[cells[rows, index]]
        factors = np.where(values < 1, _WIDEST_ENVELOPE ** -rng.random(len(rows)), 1)
        cells[rows, index] = number_cells(values * factors)


def _add_usual_calls(cells: Cells, rows: NDArray[np.intp], rng: np.random.Generator) -> None:
    """Count a device's usual calls into rows of learned behaviours.

    Episodes are staged on empty days. Without this, a detector takes a large upload for harmless
    when it goes to a server that the device calls often, and one long look-up for a tunnel.
    """
    luck = rng.random((4, len(rows)))
    hourly = _MOST_USUAL_CALLS ** luck[0]
    for name, combine, usual in (
        ("flows_hour", np.add, np.rint(hourly)),
        ("sent_hour", np.add, 70 * hourly),  # as look-ups or retries would
        ("flows_minute", np.add, np.rint(hourly / 60)),
        ("since_last_flow", np.fmin, 3600 / hourly * luck[1]),
        ("rate_over_envelope", np.fmax, luck[2]),
        ("failed_share", np.fmax, (400 * luck[3] - 280).clip(0, 100)),
    ):
        index = _COLUMNS.index(name)
        cells[rows, index] = number_cells(combine(VALUES[cells[rows, index]], usual))


def _is_like_a_move(played: Batch) -> NDArray[np.bool_]:
    """Without names, calls with a service's usual sizes are that service at a new address."""
    return np.asarray((played["size_mismatch"] == 0) & (played["naming"] == Naming.NOT_NEEDED))


def fit(labelled: TrainingRows, *, seed: int) -> Model:
    """Train an int8 detector of canonical flows, which is not yet calibrated."""
    classes = (*CLASSES, *sorted(set(labelled.labels.tolist()) - set(CLASSES)))
    rows = Rows(labelled.cells, label_indexes(labelled.labels, classes))
    schema = flow_schema()
    network = network_for(schema, len(classes))
    longer = np.clip(len(rows.labels) / _SCHEDULE_ROWS, 1, 1.5)
    schedule = [(round(steps * longer), rate) for steps, rate in _SCHEDULE]
    weights = train_centrally(network, Encoder(schema), rows, len(classes), schedule, seed=seed)
    return Model(schema, classes, export_graph(network, weights), generated=GENERATED)
