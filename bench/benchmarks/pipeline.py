"""Measure the throughput, latency and memory of detection from end to end.

It times files and captures to incidents, and one flow to its callback, and watches the daemon's
memory. The traffic is synthetic, except for --captures. The daemon reads ten times --flows.
As root, it also captures from a veth pair between two network namespaces that it makes.
"""

import gzip
import os
import queue
import resource
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
from msgspec.structs import replace

from bench.benchmarks._command import Results, benchmark
from bench.data import sensors
from bench.harness.memory_limit import megabytes
from bench.harness.stopwatch import has_peer
from bench.harness.veth import CABLE, Veth
from bench.ward import named_site, ward_flows, write_conn_log
from edge_sdk.detect.bundle import Model
from edge_sdk.detect.detector import Detector
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.stored import encode_baseline
from edge_sdk.errors import FedwardError, InputError
from edge_sdk.flows import read_flows
from edge_sdk.flows.batches import in_time_order, select
from edge_sdk.flows.layout import BENIGN, Batch
from edge_sdk.gateway.lifecycle import Gateway
from edge_sdk.incidents.events import Incident
from edge_sdk.incidents.in_files import incidents_in
from edge_sdk.incidents.triage import SitePolicy, Triage
from edge_sdk.learn.alone import learn_baseline, take_as_ordinary
from edge_sdk.service.control_client import ask
from edge_sdk.sinks.formats import Event, eve
from edge_sdk.trust.bundle_file import sign_release
from edge_sdk.trust.identity import Authority

_PARTS = ("files", "site", "capture", "live", "latency", "memory")

_PCAP_HEADER_BYTES = 24
_READ_TIMEOUT_S = 120
# A child's `ru_maxrss` would count the memory of the process that started it.
_PEAK_KB = """
import atexit, runpy
status = lambda: open("/proc/self/status").read()
atexit.register(lambda: print(status().partition("VmHWM:")[2].split()[0]))
runpy.run_module("edge_sdk", run_name="__main__")
"""


@benchmark("pipeline", __doc__)
@click.option("--flows", default=1_000_000, type=click.IntRange(2000), help="Flows per file.")
@click.option("--model", type=Path, metavar="BUNDLE", help="By default, one is learned first.")
@click.option("--only", multiple=True, type=click.Choice(_PARTS), help="Run only these parts.")
@click.option(
    "--captures",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="A pcap file, or a folder of them, to time in place of a synthetic one.",
)
def command(
    flows: int, model: Path | None, only: tuple[str, ...], captures: tuple[Path, ...]
) -> Results:
    parts = only or _PARTS
    results: Results = {}
    with TemporaryDirectory() as name:
        folder = Path(name)
        if model is None:
            learn_model(model := folder / "model.fwb")
        for traffic in (ordinary, under_attack) if "files" in parts else ():
            batch, timed = traffic(flows), results.setdefault(traffic.__name__, {})
            for form, write in sensors.WRITERS.items():
                write(batch, folder / "flows")
                timed[form] = file_to_incidents(folder / "flows", model)
        if "site" in parts:
            results["site"] = {
                f"{devices}_devices": learned_site(folder, model, devices, flows)
                for devices in (500, 5000)
            }
        if "capture" in parts:
            path = folder / "capture.pcap"
            if captures:
                join_captures(captures, path)
            else:
                sensors.write_capture(path, flows, 1.77e9)
            results["capture"] = capture_to_incidents(path, model, nfstream=has_peer("nfstream"))
        if "live" in parts and os.geteuid() == 0:
            results["live"] = live_capture(folder, model, min(flows / 10_000, 20))
        elif "live" in parts:
            click.echo("live capture is not measured: network namespaces need root", err=True)
        if "latency" in parts:
            trials = min(flows // 100, 1000)
            results["submit_to_callback"] = submit_to_callback(folder, model, trials)
        if "memory" in parts:
            idle_s = min(flows / 10_000, 20)
            results["daemon"] = daemon_memory(folder, model, flows, idle_s=idle_s)
    return results


def ordinary(flows: int, seed: int = 1) -> Batch:
    """The synthetic ward without its attacks."""
    ward = ward_flows(max(flows * 5 // 4, 1000), seed)
    return select(ward, np.flatnonzero(ward["label"] == BENIGN)[:flows])


def under_attack(flows: int) -> Batch:
    """One flow in fifty is ordinary. The rest are a scan, then a flood from spoofed sources."""
    benign = ordinary(flows // 50)
    start, half = float(benign["ts"][-1]), (flows - len(benign["ts"])) // 2
    attacks = sensors.port_scan(half, start), sensors.spoofed_flood(half, start + half / 1000 + 60)
    return in_time_order([{name: part[name] for name in benign} for part in (benign, *attacks)])


def learn_model(path: Path) -> None:
    _write_bundle(take_as_ordinary([ordinary(30_000, seed=0)]), path)


def _write_bundle(model: Model, path: Path) -> None:
    path.write_bytes(sign_release(Authority.create("site").enrol("site"), 1, model.encode()))


def file_to_incidents(path: Path, model: Path) -> dict[str, float]:
    """The throughput of `fedward detect`, in wall-clock time and in CPU time."""
    detector, triage = Detector.load(model), Triage(SitePolicy())
    wall, cpu = time.perf_counter(), time.process_time()
    for incident in incidents_in([path], detector, triage):
        eve(Event(incident.first, "bench", incident))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    counts = triage.counts
    return {
        "flows_a_second": counts.flows / wall,
        "flows_a_processor_second": counts.flows / cpu,
        "flagged_share": counts.flagged / counts.flows,
        "incidents": counts.incidents,
    }


def learned_site(folder: Path, model: Path, devices: int, flows: int) -> dict[str, float]:
    """Zeek's conn.log and dns.log to incidents, against a baseline of the hours before them.

    The memory is the peak of `fedward detect`, in a process of its own.
    """
    (folder := folder / f"{devices} devices").mkdir()
    site, learned = named_site(devices, flows + (cut := 60 * devices)), Baseline()
    for part, rows in ("before", slice(cut)), ("after", slice(cut, None)):
        (folder / part).mkdir()
        write_conn_log(select(site, rows), folder / part / "conn.log")
        sensors.write_dns_log(select(site, rows), folder / part / "dns.log")
    learn_baseline(learned, list(read_flows(folder / "before")), ())
    with_baseline = replace(Detector.load(model).scorer.model, baseline=encode_baseline(learned))
    _write_bundle(with_baseline, model := folder / "site.fwb")

    arguments = "detect", str(folder / "after"), "--model", str(model)
    peak_kb = subprocess.check_output([sys.executable, "-c", _PEAK_KB, *arguments]).split()[-1]
    return file_to_incidents(folder / "after", model) | {"peak_mb": int(peak_kb) * 1024 / 1e6}


def capture_to_incidents(path: Path, model: Path, *, nfstream: bool) -> dict[str, float]:
    """The median CPU time of five runs each, in turn, with child processes and without imports.

    fedward reads names and goes on to incidents, as `detect` does. The others only build flows,
    and NFStream has one meter and no dissection.
    """
    calls: dict[str, Callable[[], object]] = {"fedward": lambda: file_to_incidents(path, model)}
    if softflowd := shutil.which("softflowd", path=f"{os.environ.get('PATH', '')}:/usr/sbin"):
        calls["softflowd"] = lambda: _softflowd(softflowd, path)
    else:
        click.echo("softflowd is not timed: it is not installed", err=True)
    if nfstream:
        from nfstream import NFStreamer

        calls["nfstream"] = lambda: sum(
            1 for _ in NFStreamer(str(path), n_dissections=0, n_meters=1)
        )
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(5):
        for name, run in calls.items():
            start = _cpu_seconds_with_children()
            run()
            seconds[name].append(_cpu_seconds_with_children() - start)
    results = {f"{name}_cpu_seconds": median(each) for name, each in seconds.items()}
    for peer in list(calls)[1:]:
        results[f"fedward_over_{peer}"] = median(seconds["fedward"]) / median(seconds[peer])
    return results


def _softflowd(program: str, path: Path) -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as collector:
        collector.bind(("127.0.0.1", 0))
        options = "-d", "-c", "none", "-n", f"127.0.0.1:{collector.getsockname()[1]}"
        subprocess.run([program, "-r", path, *options], check=True, capture_output=True)


def _cpu_seconds_with_children() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def join_captures(captures: Sequence[Path], joined: Path) -> None:
    """Unzip pcap files into one, so that no program pays for gzip or for starting again."""
    paths = [
        path for each in captures for path in (sorted(each.iterdir()) if each.is_dir() else [each])
    ]
    formats = set()
    with joined.open("wb") as output:
        for path in paths:
            with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
                header = file.read(_PCAP_HEADER_BYTES)
                formats.add(header[:4] + header[20:])
                if len(formats) > 1:
                    raise InputError(f"{path}: only pcap files of one link type can be joined")
                if not output.tell():
                    output.write(header)
                shutil.copyfileobj(file, output)


def live_capture(folder: Path, model: Path, seconds: float) -> Results:
    """A real daemon on a veth pair: idle, with a bulk transfer, and with small packets."""
    settings = _settings(folder / "live", model, f'[[input]]\ninterface = "{CABLE}"')
    with ExitStack() as stack:
        veth = Veth(stack)
        pid, status = stack.enter_context(daemon(settings, ["ip", "netns", "exec", veth.gateway]))

        def measure(send: Callable[[], object]) -> dict[str, float]:
            before = status()
            (packets, size), cpu, start = veth.carried(), _cpu_seconds(pid), time.monotonic()
            send()
            elapsed, cpu = time.monotonic() - start, _cpu_seconds(pid) - cpu
            packets, size = np.subtract(veth.carried(), (packets, size)).tolist()
            time.sleep(2)  # for the ring's last block
            after = status()
            return {
                "packets_a_second": packets / elapsed,
                "megabits_a_second": 8e-6 * size / elapsed,
                "packets_sent": packets,
                "packets_read": after["feeds"][CABLE]["packets"]
                - before["feeds"][CABLE]["packets"],
                "packets_lost": after["lost"].get("input", 0) - before["lost"].get("input", 0),
                "percent_of_a_core": 100 * cpu / elapsed,
                "peak_mb": megabytes(pid, "VmHWM"),
            }

        time.sleep(min(seconds, 3))
        return {
            "idle": measure(lambda: time.sleep(seconds)),
            "bulk_tcp": measure(lambda: veth.send_tcp(1e9, seconds)),
            "small_packets": measure(lambda: veth.send_small(200_000, seconds)),
        }


def flood(trial: int) -> dict[str, Any]:
    """One flow that opens an incident: from a new source, and too seldom to count as noise."""
    ends = {
        "src_ip": f"10.99.{trial // 250 % 250}.{trial % 250 + 1}",
        "src_port": 4000,
        "dst_ip": f"192.0.2.{trial % 250}",
        "dst_port": 9,
    }
    sizes = {"src_packets": 10**5, "src_bytes": 10**8, "dst_packets": 0, "dst_bytes": 0}
    return {"ts": 1.77e9 + 14_400 * trial, "duration": 20, "proto": "udp", **ends, **sizes}


def submit_to_callback(folder: Path, model: Path, trials: int) -> dict[str, float]:
    """Each trial is one flow that opens an incident, which is explained and recorded."""
    arrivals: queue.SimpleQueue[float] = queue.SimpleQueue()

    def on_incident(incident: Incident) -> None:
        if incident.state == "opened":
            arrivals.put(time.perf_counter())

    settings = _settings(folder / "latency", model)
    latencies = []
    with Gateway.from_config(settings, on_incident=on_incident) as gateway:
        for trial in range(trials):
            flow = flood(trial)
            start = time.perf_counter()
            gateway.submit(flow)
            try:
                latencies.append(1000 * (arrivals.get(timeout=10) - start))
            except queue.Empty:
                raise InputError(f"{model}: raises no incident for a 100 MB flood") from None
            time.sleep(0.01)
    return {
        "median_ms": median(latencies),
        "99th_percentile_ms": float(np.quantile(latencies, 0.99)),
        "worst_ms": max(latencies),
    }


def daemon_memory(folder: Path, model: Path, flows: int, *, idle_s: float) -> dict[str, float]:
    """A real daemon's memory, idle and then following a log in which every flow has a new source.

    The peak is taken after `flows` flows, and again after ten times as many.
    """
    settings = _settings(folder / "memory", model, '[[input]]\nlog = "conn.log"')
    log, part = settings.with_name("conn.log"), settings.with_name("next")
    with daemon(settings) as (pid, status):
        time.sleep(min(idle_s, 2))
        before = _cpu_seconds(pid)
        time.sleep(idle_s)
        results = {
            "idle_percent_of_a_core": 100 * (_cpu_seconds(pid) - before) / idle_s,
            "idle_mb": megabytes(pid, "VmRSS"),
        }
        step = min(flows, 250_000)
        for done in range(0, 10 * flows, step):
            write_conn_log(
                sensors.spoofed_flood(step, 1.77e9 + done / 1e4, first_source=done), part
            )
            part.replace(log)
            deadline = time.monotonic() + _READ_TIMEOUT_S
            while status()["flows"] < done + step:
                if time.monotonic() > deadline:
                    raise FedwardError(f"the gateway stopped reading its log: {status()}")
                time.sleep(0.1)
            if done < flows <= done + step:
                results[f"peak_mb_after_{done + step}_sources"] = megabytes(pid, "VmHWM")
        results[f"peak_mb_after_{status()['flows']}_sources"] = megabytes(pid, "VmHWM")
        results["incidents"] = status()["incidents"]
    return results


def _settings(folder: Path, model: Path, more: str = "") -> Path:
    folder.mkdir()
    (folder / "model.fwb").write_bytes(model.read_bytes())
    path = folder / "gateway.toml"
    path.write_text(f'state = "state"\nmodel = "model.fwb"\n{more}\n')
    return path


@contextmanager
def daemon(
    settings: Path, launcher: Sequence[str] = ()
) -> Iterator[tuple[int, Callable[[], dict[str, Any]]]]:
    command = [*launcher, sys.executable, "-m", "edge_sdk", "gateway", str(settings)]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert process.stderr
        try:
            if b"started" not in (line := process.stderr.readline()):
                raise FedwardError(f"the gateway did not start: {line.decode().strip()}")
            yield process.pid, lambda: ask(settings.parent / "state/gateway.sock", "status")
        finally:
            process.terminate()
            process.communicate()


def _cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/stat")
    ticks = [path.read_text().rpartition(")")[2].split()[11:13] for path in threads]
    return sum(int(user) + int(system) for user, system in ticks) / os.sysconf("SC_CLK_TCK")
