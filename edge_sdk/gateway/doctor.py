"""The checks of `fedward doctor`. Each returns what it found, if anything, or raises an error."""

import os
import platform
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from select import select
from typing import NamedTuple

from edge_sdk.errors import FedwardError, FleetError, InputError, describe_error
from edge_sdk.flows import Feed, FeedSummary, LiveCapture, LogFollower, Problem
from edge_sdk.flows.feed import FeedHealth
from edge_sdk.incidents.site import LoadedSite
from edge_sdk.mqtt.broker import broker_of
from edge_sdk.mqtt.connection import Connection, Failure, down_topic
from edge_sdk.service.control_client import ask
from edge_sdk.service.event_loop import EventLoop
from edge_sdk.service.gateway_settings import MB, GatewaySettings, Input, load_settings
from edge_sdk.service.key_files import load_identity
from edge_sdk.storage import read_text

_BROKER_S = 6
_CAPTURE_S = 3
_SAMPLE_FLOWS = 20_000
_READABLE = "name files that this user can read; an interface needs CAP_NET_RAW"
_ENROL = "enrol this gateway with `fedward gateway join`: see docs/fleet.md"
_BROKER_ADVICE: dict[Failure, str] = {
    "certificate": "copy the fleet's broker-ca.crt to the key folder, or set `ca_file`; check the"
    " host's name and this device's clock",
    "login": "ask the fleet's operator to update the broker's logins and reload it, and whether"
    " this gateway is revoked",
}


class _BrokerError(FleetError):
    def __init__(self, problem: str, failure: Failure) -> None:
        super().__init__(problem)
        self.failure = failure


class CheckResult(NamedTuple):
    subject: str
    found: str
    advice: str = ""  # empty where all is well


def run_checks(path: Path | None) -> list[CheckResult]:
    """Without a gateway's settings, only the runtime is checked."""
    advice = "install the profile's wheels; on ARM they need glibc 2.34, and ARMv7 needs numpy 1"
    results = [_try("runtime", _runtime, advice)]
    if not path:
        return results
    try:
        settings = load_settings(path)
    except (FedwardError, OSError) as error:
        advice = "correct the file: see docs/reference.md"
        return [*results, CheckResult("settings", str(error), advice)]
    results.append(CheckResult("settings", f"profile {settings.profile}"))
    keys = _try("keys", partial(_keys, settings), _ENROL)
    results += [keys, *(_input(each, settings.payloads) for each in settings.input)]
    for subject, check, advice in _CHECKS:
        if keys.advice and check in (_detector, _broker):
            results.append(CheckResult(subject, "not checked without keys", "fix the keys first"))
        else:
            results.append(_try(subject, partial(check, settings), advice))
    return [result for result in results if result.found]


def _try(subject: str, check: Callable[[], str], advice: str) -> CheckResult:
    try:
        return CheckResult(subject, check())
    except _BrokerError as error:
        return CheckResult(subject, str(error), _BROKER_ADVICE.get(error.failure, advice))
    except (FedwardError, ImportError, OSError, SystemError) as error:
        return CheckResult(subject, describe_error(error), advice)


def _runtime() -> str:
    import numpy as np

    from edge_sdk.detect.runtime import NAME as RUNTIME

    if RUNTIME == "tflite-runtime" and not np.__version__.startswith("1."):
        raise ImportError(f"tflite-runtime cannot run with numpy {np.__version__}")
    return f"{RUNTIME}, numpy {np.__version__}, Python {platform.python_version()}"


def _detector(settings: GatewaySettings) -> str:
    from edge_sdk.detect import runtime
    from edge_sdk.detect.detector import Detector
    from edge_sdk.detect.ensemble import check_reads_flows

    if settings.model:
        check_reads_flows(Detector.load(settings.model, authority=settings.load_authority()))
        return f"{settings.model} loads"
    if settings.fleet:
        return "it comes from the fleet"
    if settings.learning.own and settings.limits.trains:
        if not runtime.CAN_BUILD:
            raise InputError(f"there is no model and no fleet, and {runtime.NAME} cannot learn one")
        return f"learned here, after {settings.learning.hours:g} hours of traffic"
    raise InputError("there is no model, no fleet and no learning, so nothing would be detected")


def _keys(settings: GatewaySettings) -> str:
    if not settings.fleet:
        return "none are needed without a fleet"
    identity = load_identity(settings.fleet.keys, "gateway")
    return f"certified as {identity.name} in {identity.fleet}"


def _input(source: Input, payloads: bool) -> CheckResult:
    """What a sample of the input holds."""
    problems: list[Problem] = []
    try:
        if source.log:
            summary = _sample_log(source.log, source.link_bytes, problems, payloads)
        else:
            summary = _sample_interface(source.interface, problems, payloads)
    except (FedwardError, OSError) as error:
        advice = f"{_READABLE}; a log must hold flows: see docs/input.md"
        return CheckResult("input", describe_error(error), advice)
    lost = [problem.message for problem in problems if problem.lost]
    found = "; ".join([f"{source}: {summary}", *summary.lines()[1:], *lost[:1]])
    return CheckResult("input", found, "; ".join(summary.faults.values()))


def _sample_log(
    log: Path, link_bytes: int | None, problems: list[Problem], payloads: bool
) -> FeedSummary:
    feed = Feed(problems.append, link_bytes=link_bytes, payloads=payloads)
    if log.stat().st_size:
        LogFollower(log).close()
        list(feed.read(log, most_flows=_SAMPLE_FLOWS))
    return feed.summary


def _sample_interface(interface: str, problems: list[Problem], payloads: bool) -> FeedSummary:
    health, deadline = FeedHealth(FeedSummary()), time.monotonic() + _CAPTURE_S
    with closing(LiveCapture(interface, on_problem=problems.append, payloads=payloads)) as capture:
        while (left := deadline - time.monotonic()) > 0:
            select([capture], [], [], left)
            if batch := capture.poll():
                health.check(batch)
        if batch := capture.flush():
            health.check(batch)
    return health.summary


def _other_files(settings: GatewaySettings) -> str:
    if settings.leases:
        read_text(settings.leases)
    if problems := LoadedSite(settings).problems:
        raise InputError("; ".join(problems))
    if settings.learning.labelled:
        next(settings.learning.labelled.iterdir(), None)
    return "" if settings.input else "only what the firmware submits"


def _output(settings: GatewaySettings) -> str:
    for path in filter(None, [settings.socket, *(sink.file for sink in settings.sinks)]):
        if path.is_dir():
            raise InputError(f"{path} is a folder")
        if path.parent != settings.state:  # which the gateway makes, and `_disk` checks
            _require_writable(path.parent)
    for sink in settings.sinks:
        for path in filter(None, (sink.ca_file, sink.cert_file, sink.key_file, sink.token_file)):
            read_text(path)
    return f"events go to {', '.join(map(str, settings.sinks)) or 'no sink'}"


def _broker(settings: GatewaySettings) -> str:
    if not (fleet := settings.fleet):
        return "none is needed without a fleet"
    try:
        state = ask(settings.socket_path, "status")["fleet"]
    except (FedwardError, OSError):
        state = None
    # A second connection under the gateway's name would cut off a running one.
    if state == "online":
        return "the running gateway is online"
    identity = load_identity(fleet.keys, "gateway")
    broker = broker_of(fleet.broker, fleet.keys, identity, **fleet.tls_files)
    connected = threading.Event()
    with EventLoop() as loop:
        link = Connection(
            loop,
            broker,
            f"{identity.fleet}-{identity.name}-doctor",
            [down_topic(identity.fleet)],
            on_connect=connected.set,
            on_message=lambda _: None,
            on_tick=lambda: None,
        )
        loop.call(link.open)
        connected.wait(0 if link.problem else _BROKER_S)
        error = _BrokerError(link.problem or f"{broker}: no answer", link.failure)
        loop.call(link.close)
    if not connected.is_set():
        raise error
    return f"connected to {broker}"


def _disk(settings: GatewaySettings) -> str:
    state = settings.state.absolute()
    nearest = next(folder for folder in (state, *state.parents) if folder.exists())
    _require_writable(nearest)
    free, needed = shutil.disk_usage(nearest).free / MB, 2 * settings.limits.store_mb
    if free < needed:
        raise InputError(f"{nearest} has {free:,.0f} MB free, and may need {needed:,.0f}")
    return f"{free:,.0f} MB free for {state}"


def _require_writable(folder: Path) -> None:
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{folder} is not a folder that this user can write")


_CHECKS: list[tuple[str, Callable[[GatewaySettings], str], str]] = [
    ("detector", _detector, "set `model` to a bundle from your fleet or from `fedward learn`"),
    ("input", _other_files, _READABLE),
    ("output", _output, "correct the path, or make its folder and give it to this user"),
    ("broker", _broker, "check `broker`, its TLS files and the firewall; detection works without"),
    ("disk", _disk, "point `state` at a writable folder with room, or lower `limits.store_mb`"),
]
