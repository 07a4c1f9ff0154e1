"""Short scripted feeds of flows and announcements."""

from edge_sdk.devices.baseline import Baseline
from edge_sdk.flows.announcements import Announcement
from edge_sdk.flows.flow import Flow, stack_flows

START = 1_780_000_000.0
PUMP, OTHER, ROUTER = "00:11:22:00:00:01", "00:11:22:00:00:02", "00:99:99:00:00:01"
SERVER = "203.0.113.9"


def flow(
    at, src_ip, src_mac="", *, to=SERVER, port=2575, proto="tcp", src_port=50000, packets=5, **more
):
    """An answered flow, `at` seconds after the start."""
    sizes = packets, packets, 180 * packets, 180 * packets
    return Flow(START + at, 1, proto, src_ip, src_port, to, port, *sizes, src_mac, **more)


def said(at, source, address, mac="", **more):
    return Announcement(START + at, source, address, mac, **more)


def steady(address, mac="", begin=0, end=7200, **more):
    return [flow(at, address, mac, **more) for at in range(begin, end, 120)]


def batches(records, baseline, size):
    """As a reader gives them: announcements come before the batch of their time."""
    records = sorted(records, key=lambda each: each.ts)
    for start in range(0, len(records), size):
        part = records[start : start + size]
        for each in part:
            if isinstance(each, Announcement):
                baseline.observe(each)
        if flows := [each for each in part if isinstance(each, Flow)]:
            yield stack_flows(flows)


def watch(records, baseline=None, size=4096):
    """The baseline, which learns for an hour; its events; and how many flows were changes."""
    baseline, events, changes = baseline or Baseline(period_s=3600), [], 0
    for batch in batches(records, baseline, size):
        assessment = baseline.assess(batch)
        events += [each for each in assessment.events if each.kind != "silent"]
        changes += int(assessment.changed.sum())
    return baseline, events, changes
