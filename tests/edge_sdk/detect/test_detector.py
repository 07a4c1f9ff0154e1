from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import msgspec
import numpy as np
import pytest

from edge_sdk import BundleError, Costs, Detector
from edge_sdk.detect.bundle import LOGIT_STEP, Calibration
from edge_sdk.detect.costs import ACTIONS
from edge_sdk.detect.explain import COALITIONS, design_for
from edge_sdk.trust.bundle_file import sign_release
from edge_sdk.trust.identity import Authority
from tests.samples import TABLE, table, train


@pytest.fixture(scope="module")
def model():
    return msgspec.structs.replace(train(TABLE, table())[0], calibration=Calibration(0.8, 0.3))


def test_unseen_rows_get_their_class_and_action(model):
    batch = table(seed=1)
    verdicts = Detector(model).score(batch)
    assert (verdicts.classes == batch["label"]).mean() > 0.99
    assert ((verdicts.actions == "intrusion") == (batch["label"] != "benign")).mean() > 0.99


def test_an_empty_batch_has_no_verdicts(model):
    assert len(Detector(model).score(table(rows=0))) == 0


def test_threads_can_share_a_detector(model):
    detector, batches = Detector(model), [table(rows, seed=rows) for rows in range(1, 900, 9)]
    with ThreadPoolExecutor(4) as pool:
        for batch, verdicts in zip(batches, pool.map(detector.score, batches), strict=True):
            np.testing.assert_array_equal(verdicts.p, detector.score(batch).p)


@pytest.mark.parametrize(
    ("costs", "expected"),
    [
        (Costs(), {0.04: "benign", 0.06: "refer", 0.74: "refer", 0.76: "intrusion"}),
        (Costs(referral=1), {0.16: "benign", 0.17: "intrusion", 0.5: "intrusion"}),
    ],
)
def test_the_cheapest_action_is_taken(costs, expected):
    actions = costs.decide(np.array(list(expected)))
    assert [ACTIONS[action] for action in actions] == list(expected.values())


def test_costs_are_set_at_load_and_cannot_be_assigned(model):
    costs = Costs(referral=1e-6, miss=1e6, false_alarm=1e6)
    detector = Detector(model, costs)
    with pytest.raises(AttributeError):
        detector.costs = Costs()
    assert detector.costs == costs
    assert set(detector.score(table()).actions) == {"refer"}


def test_an_explanation_names_the_cause_in_the_rows_own_units(model):
    detector, batch = Detector(model), table(seed=2)
    row = list(batch["label"]).index("exfiltration")
    explanation = detector.explain(detector.score(batch), row)
    first = explanation.top[0]
    assert (first.feature, first.value) == ("size", batch["size"][row])
    assert first.usual == pytest.approx(400, rel=0.1)
    assert first.contribution > 5
    assert {reason.feature: reason.value for reason in explanation.top}["kind"] == batch["kind"][
        row
    ]
    assert explanation.faithfulness > 0.8


def test_attributions_are_the_exact_shapley_values_on_few_features(model):
    detector, batch = Detector(model), table(rows=6, seed=3)
    scorer, cells = detector.scorer, detector.score(batch).features.cells
    columns = {"size": [0], "rate": [1], "noise": [2], "port": [3, 4], "kind": [5]}
    for row in cells:
        exact = dict.fromkeys(scorer.features, 0.0)
        for order in permutations(columns):
            path = np.tile(
                np.array([e.baseline for e in model.schema.encodings], np.uint16), (6, 1)
            )
            for step, name in enumerate(order, 1):
                path[step:, columns[name]] = row[columns[name]]
            gains = np.diff(0.8 * LOGIT_STEP * scorer.outputs(path)[:, 0])
            for name, gain in zip(order, gains, strict=True):
                exact[name] += gain / 120
        assert scorer.attribute(row).contributions == pytest.approx(list(exact.values()), abs=1e-6)


@pytest.mark.parametrize("features", [1, 2, 9, 30, 80, 200])
def test_sampled_values_add_up_and_are_exact_for_pairwise_interactions(features):
    members, solver = design_for(features)
    assert len(members) <= COALITIONS
    rng = np.random.default_rng(0)
    wild = rng.normal(size=len(members))
    assert (solver @ wild).sum() == pytest.approx(wild[1] - wild[0])
    if features < COALITIONS // 2:
        pairs = rng.normal(size=(features, features))
        values = np.einsum("ci,ij,cj->c", members, pairs, members)
        assert solver @ values == pytest.approx((pairs.sum(0) + pairs.sum(1)) / 2)


def test_a_bundle_opens_only_whole_and_from_the_given_authority(model, tmp_path):
    authority, path = Authority.create("ward"), tmp_path / "model.fwb"
    bundle = sign_release(authority.enrol("coordinator", "coordinator"), 1, model.encode())
    path.write_bytes(bundle)
    assert Detector.load(path, authority=authority.public_key).layout == TABLE
    with pytest.raises(BundleError, match=r"model\.fwb"):
        Detector.load(path, authority=Authority.create("ward").public_key)
    for place in range(0, len(bundle), 97):
        with pytest.raises(BundleError):
            Detector.from_bytes(bundle[:place] + bytes([bundle[place] ^ 1]) + bundle[place + 1 :])


def test_a_graph_that_does_not_fit_its_schema_is_refused(model):
    with pytest.raises(BundleError, match="another schema"):
        Detector(msgspec.structs.replace(model, classes=("benign", "attack")))
    with pytest.raises(BundleError, match="does not load"):
        Detector(msgspec.structs.replace(model, graph=model.graph[:100]))
