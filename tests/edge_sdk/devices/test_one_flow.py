from collections import Counter

import numpy as np

from bench.ward import ward_flows
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.behaviours import Standing
from edge_sdk.devices.one_flow import OneFlow
from edge_sdk.flows.batches import chunks


def assess_singly(flows):
    baseline = Baseline(period_s=np.ptp(flows["ts"]) / 3)
    assessments = list(map(baseline.assess, chunks(flows, 1)))
    tables = baseline.catalogue.table.rows, baseline.catalogue.devices.times.rows
    return assessments, (*tables, baseline._fans.sources, baseline._fans.targets)


def test_plain_python_measures_and_stores_what_numpy_does(monkeypatch):
    flows = ward_flows(2500, seed=3)
    flows["duration"][::97] = 400
    flows["duration"][::301] = np.nan
    flows["dst_packets"][::53] = 0
    plain, plain_tables = assess_singly(flows)
    monkeypatch.setattr(OneFlow, "count", lambda *_: False)
    usual, usual_tables = assess_singly(flows)

    taken = Counter(each.standing.item() for each in plain if isinstance(each.measured, OneFlow))
    assert taken.keys() == {Standing.KNOWN, Standing.UNJUDGED}
    assert min(taken.values()) > 300
    for part in (
        lambda each: each.measured.values,
        lambda each: (each.standing, each.familiar, each.changed, each.slots),
        lambda each: (each.measured.failed, each.measured.expected),
        lambda each: len(each.events),
    ):
        np.testing.assert_allclose(list(map(part, plain)), list(map(part, usual)), 1e-6)
    for ours, theirs in zip(plain_tables, usual_tables, strict=True):
        for name in ours.dtype.names:
            np.testing.assert_allclose(ours[name], theirs[name], 1e-6, err_msg=name)
