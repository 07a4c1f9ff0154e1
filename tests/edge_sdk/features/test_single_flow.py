import numpy as np

from bench.ward import WARD_BUNDLE, named_site, ward_flows
from edge_sdk import Detector
from edge_sdk.devices.one_flow import OneFlow
from edge_sdk.flows.batches import chunks


def score_singly(flows):
    detector = Detector.load(WARD_BUNDLE)
    detector.baseline.catalogue.period_s = np.ptp(flows["ts"]) / 3
    return [(detector, detector.score(flow)) for flow in chunks(flows, 1)]


def test_a_single_flow_has_the_features_that_arrays_give(monkeypatch):
    flows = named_site(5, 600)
    flows["src_packets"][::41] = 0
    plain = [verdicts.features for _, verdicts in score_singly(flows)]
    monkeypatch.setattr(OneFlow, "count", lambda *_: False)
    usual = [verdicts.features for _, verdicts in score_singly(flows)]

    assert sum(isinstance(each.assessment.measured, OneFlow) for each in plain) > 400
    assert any(each.numbers[7] for each in plain), "no flow has a query"
    for ours, theirs in zip(plain, usual, strict=True):
        np.testing.assert_allclose(ours.numbers, theirs.numbers, 1e-6)
        assert abs(ours.cells.astype(int) - theirs.cells).max() <= 1  # a value on a cell's edge
        assert np.array_equal(ours.texts, theirs.texts)
        assert np.array_equal(ours.cells[:, -6:], theirs.cells[:, -6:])


def test_a_single_flow_gets_the_verdict_that_it_gets_among_others():
    flows = ward_flows(1200, seed=3)
    seen = set()
    for detector, alone in score_singly(flows):
        features, assessment = alone.features, alone.features.assessment
        twice = assessment._replace(
            standing=assessment.standing.repeat(2), familiar=assessment.familiar.repeat(2)
        )
        both = detector.judge(
            features._replace(cells=features.cells.repeat(2, 0), assessment=twice)
        )
        for name in "p", "classes", "actions", "novel":
            assert getattr(alone, name).tolist() == getattr(both, name)[:1].tolist()
        seen.add((alone.actions.item(), alone.novel.item()))
    assert {action for action, _ in seen} == {"benign", "refer", "intrusion"}
    assert {novel for _, novel in seen} == {False, True}
