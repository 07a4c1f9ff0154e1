import numpy as np
import pytest

from bench.benchmarks.evasion import shaped
from bench.data.dataset import Split
from bench.harness.unmasked_fleet import UnmaskedFleet
from coordinator.training.federation import Federation
from coordinator.training.plan import Plan
from edge_sdk.features.encoder import encoder_for
from edge_sdk.features.extract import Extractor
from edge_sdk.flows import BENIGN, FLOWS, Layout, to_batch
from edge_sdk.learn.shaping import Shaper
from edge_sdk.learn.site import Site
from tests.samples import TABLE

KDD = Layout("kdd", ("duration", "src_bytes", "dst_bytes"))


def probes(seed, rows=1000):
    """The size sent gives each probe away. The size of its answer nearly always does too."""
    rng = np.random.default_rng(seed)
    attack = rng.random(rows) < 0.4
    batch = {
        "duration": np.where(attack, 0, rng.integers(1, 90, rows)),
        "src_bytes": np.where(attack, 8, rng.lognormal(6, 1, rows).round()),
        "dst_bytes": rng.lognormal(np.where(attack, 4, 8), 1).round(),
    }
    labels = np.where(attack, "probe", BENIGN).astype(object)
    return Split(Extractor(KDD).extract(batch), labels, np.arange(rows))


def accuracy_when_shaped(adversarial):
    parts, test = [probes(seed) for seed in range(3)], probes(9, 300)
    fleet = UnmaskedFleet([Site(KDD, each.features.cells, each.labels).work for each in parts])
    federation = Federation(fleet.run, Plan(rounds=10, adversarial=adversarial))
    run = federation.train_weights(fleet.names, KDD, (BENIGN, "probe"))
    inputs = encoder_for(run.schema).encode(shaped(Shaper(KDD), test, run))
    return np.mean((run.network.logits(run.weights, inputs)[:, 0] > 0) == (test.labels != BENIGN))


def test_default_training_withstands_padding_and_delay():
    assert accuracy_when_shaped(0) < 0.7
    assert accuracy_when_shaped(None) > 0.85


@pytest.mark.parametrize(("seconds", "padding", "packets"), [(0, 0, 0), (10, 512, 0), (1, 64, 8)])
def test_a_shaped_flow_has_the_cells_of_one_that_was_sent_so(seconds, padding, packets):
    def features(duration, src_bytes, src_packets):
        ends = {"src_ip": "10.0.0.1", "src_port": 50_000, "dst_ip": "10.0.0.2", "dst_port": 80}
        sent = {"duration": duration, "src_bytes": src_bytes, "src_packets": src_packets}
        flow = {"ts": 1e9, "proto": "tcp", "dst_packets": 2, "dst_bytes": 90, **ends, **sent}
        return Extractor(FLOWS).extract(to_batch([flow]))

    plain = features(0.5, 200, 3)
    cells = Shaper(FLOWS).shaped(plain.cells, plain.numbers, np.array([seconds, padding, packets]))
    sent = features(0.5 + seconds, 200 + padding + 40 * packets, 3 + packets)
    own = len(FLOWS.numbers) + 2  # with the bytes per packet
    assert cells[0, :own].tolist() == sent.cells[0, :own].tolist()


def test_an_unknown_table_is_not_shaped():
    assert not Shaper(TABLE).applies
