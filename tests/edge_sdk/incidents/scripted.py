"""Triage with a real baseline, and a detector whose opinions are written in the flows."""

import numpy as np

from bench.data.sensors import probes
from edge_sdk import Explanation, Reason
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.behaviours import Standing
from edge_sdk.flows.batches import concatenate, select
from edge_sdk.incidents.triage import SitePolicy, Triage


class Scripted:
    """Opinions read off a batch: its `p`, `label`, `novel` and `faithful` columns."""

    explained = 0

    def __init__(self, batch, baseline=None):
        count = len(batch["ts"])
        self._batch, self.cells = batch, np.zeros((count, 2), np.uint16)
        self.baseline = baseline or Baseline()
        self.assessment = self.baseline.assess(batch)
        self.p = np.where(self.assessment.familiar, 0, batch.get("p", 0.99))
        is_new = np.isin(self.assessment.standing, (Standing.NEW, Standing.FINDING))
        self.novel = batch.get("novel", False) | is_new

    def attacks(self, rows):
        return self._batch["label"][rows]

    def explain(self, row):
        Scripted.explained += 1
        faithful = "faithful" not in self._batch or bool(self._batch["faithful"][row])
        return Explanation([Reason("new_ports_16", 15, 0, 3.0)], 0.9), faithful


def reports(batch, triage=None, *, size=4096, opinions=None, baseline=None, **policy):
    triage, found = triage or Triage(SitePolicy(**policy)), []
    baseline = baseline or Baseline()
    triage.prepare(baseline)
    for start in range(0, len(batch["ts"]), size):
        part = select(batch, slice(start, start + size))
        found += triage.take(part, opinions(part) if opinions else Scripted(part, baseline))
    return [each.incident for each in found + triage.close_all()]


def closed(*arguments, **options):
    return [each for each in reports(*arguments, **options) if each.state == "closed"]


def texts(*values):
    return np.array(values, object)


def calls(count, start, gap=300, **columns):
    """Answered calls that the detector passes."""
    usual = {"src_ip": "10.20.1.1", "dst_ip": "10.20.0.12", "dst_port": 8883, "p": 0.0}
    usual |= {"src_packets": 8, "dst_packets": 8, "src_bytes": 900, "dst_bytes": 700}
    return probes(count, start, gap=gap, **(usual | {"label": "beacon"} | columns))


def merged(*batches):
    """In time order. Flows that have no `p` are attacks."""
    whole = [
        {"p": np.full(len(b["ts"]), 0.99), "row": np.arange(len(b["ts"]))} | b for b in batches
    ]
    batch = concatenate(whole, fill_missing=True)
    return select(batch, batch["ts"].argsort(kind="stable"))
