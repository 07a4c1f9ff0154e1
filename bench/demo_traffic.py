"""The demo's synthetic traffic: a quiet ward, a vendor's update, and one infected pump."""

import numpy as np

from bench.data.sensors import probes
from bench.ward import DEVICE_NAMES, SERVER_NAMES, ward_flows
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.stored import encode_baseline
from edge_sdk.flows import BENIGN, Batch
from edge_sdk.flows.batches import concatenate, in_time_order, select
from edge_sdk.incidents.devices import Device
from edge_sdk.incidents.site import LoadedSite
from edge_sdk.incidents.site_rules import SiteRules
from edge_sdk.learn.alone import learn_baseline

DEVICES = (
    *(Device(name, address=at, type=name.rpartition(" ")[0]) for at, name in DEVICE_NAMES.items()),
    *(Device(name, address=at) for at, name in SERVER_NAMES.items()),
)
INFECTED = "infusion pump 7"

_PUMPS = {each.name: each.address for each in DEVICES if each.type == "infusion pump"}
# Cases tell only public networks apart, so a documentation range will not do. No packet is sent.
_UPDATE_SERVER, _CONTROLLER = "93.184.216.34", "192.88.99.66"
_LEARNED_FLOWS = 30_000


def quiet_ward(seed: int, start: float, flows: int = 10_000) -> Batch:
    """Unlabelled flows, with no attack and no pump's daily update."""
    ward = ward_flows(flows, seed)
    updates = np.isin(ward["src_ip"], list(_PUMPS.values())) & (ward["dst_bytes"] > 1e6)
    ward = select(ward, (ward.pop("label") == BENIGN) & ~updates)
    return ward | {"ts": ward["ts"] + (start - ward["ts"][0])}


def learned_baseline(end: float) -> bytes:
    """What a gateway would know of the quiet ward, had it watched it until `end`."""
    ward = quiet_ward(0, 0, _LEARNED_FLOWS)
    ward["ts"] += end - ward["ts"][-1]
    LoadedSite(SiteRules(device=DEVICES)).configure(baseline := Baseline(), {})
    learn_baseline(baseline, [ward], [])
    return encode_baseline(baseline)


def vendor_update(start: float) -> Batch:
    """Every pump fetches new firmware from a server that none has used."""
    return probes(
        len(_PUMPS),
        start,
        gap=10,
        src_ip=np.array(list(_PUMPS.values()), object),
        dst_ip=_UPDATE_SERVER,
        dst_name="updates.pumps.example",
        named_by="dns",
        dst_port=443,
        duration=6.0,
        src_packets=4000,
        src_bytes=210_000,
        dst_packets=8300,
        dst_bytes=12_400_000,
    )


def infection(start: float) -> Batch:
    """One pump calls a bare address every 20 seconds, and then looks for Telnet on the ward."""
    pump, hosts = _PUMPS[INFECTED], np.array([f"10.20.2.{n}" for n in range(1, 255)], object)
    sizes = {"src_packets": 6, "src_bytes": 420, "dst_packets": 5, "dst_bytes": 310}
    calls = probes(30, start, gap=20, src_ip=pump, dst_ip=_CONTROLLER, dst_port=6667, **sizes)
    scan = probes(len(hosts), start + 420, gap=0.2, src_ip=pump, dst_ip=hosts, dst_port=23)
    return concatenate([calls, scan])


def with_events(ward: Batch, *events: Batch) -> Batch:
    """In time order, with no labels."""
    ward = ward | {"row": np.arange(len(ward["ts"]))}
    merged = in_time_order([concatenate([ward, *events], fill_missing=True)])
    merged.pop("label", None)
    return merged
