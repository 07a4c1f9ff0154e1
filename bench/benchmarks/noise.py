"""Check that a month of noise neither hides a critical device's beacon nor overfills the store.

A real gateway, with a learned detector, watches the synthetic ward on a simulated clock. It learns
for a day. An hour later a critical pump calls out every five minutes for six hours, and the noise
begins. Nobody answers anything. The command fails unless the beacon ends first in `review`, with no
other flow in its incident, and the state folder has stayed within `store_mb`.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np

from bench.benchmarks._command import Results, benchmark
from bench.benchmarks.pipeline import learn_model
from bench.data.sensors import probes, spoofed_flood
from bench.harness.replay import replaying
from bench.ward import START, large_site, ward_hours
from edge_sdk.devices.measures import DAY, HOUR
from edge_sdk.errors import FedwardError
from edge_sdk.flows.batches import in_time_order
from edge_sdk.flows.layout import Batch
from edge_sdk.service.control_client import ask
from edge_sdk.service.gateway_settings import MB

_PUMP, _CONTROLLER = "10.20.1.12", "198.51.100.80"
_FIRST_HOUR, _BEACON_HOURS, _CALLS_PER_HOUR = 25, 6, 12
_DEVICES, _PROBES_PER_DEVICE = 5000, 30


def _beacon(hour: int) -> list[Batch]:
    if not 0 <= hour - _FIRST_HOUR < _BEACON_HOURS:
        return []
    ends = {"src_ip": _PUMP, "dst_ip": _CONTROLLER, "dst_port": 443}
    sizes = {"src_packets": 6, "src_bytes": 620, "dst_packets": 5, "dst_bytes": 480}
    start, gap = START + hour * HOUR + 60, HOUR / _CALLS_PER_HOUR
    return [probes(_CALLS_PER_HOUR, start, gap=gap, duration=0.2, **ends, **sizes)]


def _spoofed(hour: int, per_second: int) -> Batch:
    count, start = int(per_second * HOUR), START + hour * HOUR
    return spoofed_flood(count, start, first_source=hour * count) | {
        "ts": start + np.arange(count) / per_second,
        "dst_ip": np.resize(np.array([f"10.20.1.{n}" for n in range(1, 255)], object), count),
    }


def _flood(hour: int) -> list[Batch]:
    return [_spoofed(hour, 1000)] if hour == _FIRST_HOUR else []


def _probing(hour: int) -> list[Batch]:
    return [_spoofed(hour, 1)] if hour >= _FIRST_HOUR else []


def _scan(hour: int) -> list[Batch]:
    if not 0 <= hour - _FIRST_HOUR < _BEACON_HOURS:
        return []
    first = 15 * hour % 240
    targets = np.array([f"10.21.{first + n // 240}.{n % 240}" for n in range(3600)], object)
    return [probes(3600, START + hour * HOUR, gap=1, src_ip=_PUMP, dst_ip=targets, dst_port=443)]


def _busy_devices(hour: int) -> list[Batch]:
    """Each reports hourly, and scans once while the beacon runs, so each has an incident."""
    calls = large_site(_DEVICES, hour)
    if hour != _FIRST_HOUR:
        return [calls]
    sources = calls["src_ip"].repeat(_PROBES_PER_DEVICE)
    count, ports = len(sources), 1 + np.arange(len(sources)) % _PROBES_PER_DEVICE
    start = START + hour * HOUR
    return [calls, probes(count, start, gap=HOUR / count, src_ip=sources, dst_port=ports)]


_NOISE = {"flood": _flood, "probing": _probing, "scan": _scan, "devices": _busy_devices}


@benchmark("noise", __doc__)
@click.option("--profile", default="pi-zero-2w", metavar="NAME", help="The profile to test.")
@click.option("--days", default=30, type=click.IntRange(1, 180), help="After the day of learning.")
@click.option("--only", multiple=True, type=click.Choice(list(_NOISE)), help="Run only these.")
def command(profile: str, days: int, only: tuple[str, ...]) -> Results:
    results = {}
    with TemporaryDirectory() as name:
        learn_model((folder := Path(name)) / "model.fwb")
        for noise in only or _NOISE:
            (settings := folder / f"{noise}.toml").write_text(
                f'profile = "{profile}"\nstate = "{noise}"\nmodel = "model.fwb"\n'
                "[learning]\nown = false\n"
                f'[[device]]\nname = "pump"\naddress = "{_PUMP}"\ncriticality = "critical"\n'
            )
            results[noise] = under_noise(settings, _NOISE[noise], days)
    if failed := {noise: figures for noise, figures in results.items() if not figures["passes"]}:
        raise FedwardError(f"the beacon was hidden, or the store overfilled: {failed}")
    return results


def under_noise(settings: Path, noise: Callable[[int], list[Batch]], days: int) -> Results:
    """The state folder is measured after each simulated hour."""
    peak_bytes = 0
    with replaying(settings) as replay:
        running = replay.gateway.settings
        for hour, ward in zip(range(int((1 + days) * DAY / HOUR)), ward_hours(), strict=False):
            parts = ward, *_beacon(hour), *noise(hour)
            replay.play([in_time_order([{name: part[name] for name in ward} for part in parts])])
            peak_bytes = max(peak_bytes, _folder_bytes(running.state))
        status = replay.gateway.status()
        listed = [case["incident"] for case in ask(running.socket_path, "list", most=1000)["cases"]]
        ask(running.socket_path, "verify")
    own = (each for each in listed if each["peers"] == [_CONTROLLER])
    place = listed.index(beacon) + 1 if (beacon := next(own, None)) else None
    return {
        "flows": status.flows,
        "incidents": status.incidents,
        "beacon_place_in_review": place,
        "beacon_flows": beacon["flows"] if beacon else 0,
        "beacon_severity": beacon and beacon["severity"],
        "flows_in_shed_incidents": status.lost.get("store full", 0),
        "peak_state_mb": peak_bytes / MB,
        "store_mb": running.limits.store_mb,
        "passes": place == 1 and peak_bytes <= running.limits.store_mb * MB,
    }


def _folder_bytes(folder: Path) -> int:
    size = 0
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # a sink's file is being rotated
            size += path.stat().st_size
    return size
