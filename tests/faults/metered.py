"""Measures a month of a `pi-zero-2w` gateway's traffic: `python -m tests.faults.metered`.

A real gateway and coordinator run in this process, on the generated mosquitto with TLS. The clock
jumps ahead whenever no answer is outstanding. A proxy before the broker counts the gateway's TLS
bytes and TCP segments, both ways, and each segment adds its IPv4 and TCP headers.
"""

import json
import logging
import os
import select
import shutil
import signal
import socket
import socketserver
import struct
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import click
import numpy as np

from bench.ward import ward_flows, write_conn_log
from coordinator.service import Service
from coordinator.settings import load_settings
from edge_sdk import Gateway
from edge_sdk.devices.sketch import SKETCH
from edge_sdk.flows import FLOWS
from edge_sdk.flows.flow import json_lines
from edge_sdk.gateway import training_process
from edge_sdk.gateway.jobs import JobResult
from edge_sdk.gateway.link_budget import MONTH_S
from edge_sdk.gateway.trainer import Trainer
from edge_sdk.learn.observation import Unobserved
from edge_sdk.learn.site import Site
from edge_sdk.mqtt.broker import broker_of
from edge_sdk.mqtt.participant import Participant
from edge_sdk.protocol.messages import LABELS, HeartbeatStatus
from edge_sdk.protocol.tasks import Contribution
from edge_sdk.service.event_loop import EventLoop
from edge_sdk.service.key_files import load_identity
from tests.brokers import free_ports, mosquitto, wait_until
from tests.commands import fleet, run
from tests.coordinator.services import rows
from tests.gateways import ordinary

# The other gateways, which have no budget. Two cannot train without the metered one.
SCENARIOS = {"three": "ab", "four": "abc", "down": "", "revoked": ""}
_STEP_S, _DAY_S = 150, 86_400  # a step divides the gateway's keep-alive and heartbeat
_RETRY_STEP_S = 25  # with no coordinator, waits begin short
_HEADER_BYTES, _SEGMENT_BYTES = 52, 1400
_SEGMENTS = struct.Struct("136xII")  # tcpi_segs_out and tcpi_segs_in, in Linux's tcp_info


class Meter(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, broker_port):
        super().__init__(("127.0.0.1", 0), _Metered)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SEGMENT_BYTES)
        self.broker_port, self.bytes = broker_port, {}  # by connection
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Metered(socketserver.BaseRequestHandler):
    def handle(self):
        address, payload = ("127.0.0.1", self.server.broker_port), 0
        with suppress(OSError), socket.create_connection(address) as broker:
            other = {broker: self.request, self.request: broker}
            for end in other:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select(other, [], [])[0][0]).recv(65_536):
                other[source].sendall(data)
                payload += len(data)
                info = self.request.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _SEGMENTS.size)
                segments = sum(_SEGMENTS.unpack(info)) + 4  # with those that will close it
                self.server.bytes[self] = payload + _HEADER_BYTES * segments


@contextmanager
def _adjustable_clock():
    """Yields a counter whose `seconds` are added to every clock. A link's month starts now."""
    monotonic, wall, ahead = time.monotonic, time.time, Counter()
    to_month = MONTH_S - wall() % MONTH_S
    with (
        patch("time.monotonic", lambda: monotonic() + ahead["seconds"]),
        patch("paho.mqtt.client.time_func", time.monotonic),
        patch("time.time", lambda: wall() + to_month + ahead["seconds"]),
    ):
        yield ahead


def _train_here(_, job):
    """In place of a training process, which would not see the adjusted clock."""
    training_process.answer(job, result := JobResult())
    return result


def _set_up(broker_port, meter_port, peers):
    fleet("create", "ward")
    fleet("mosquitto", "127.0.0.1", "--port", broker_port)
    for name in peers:
        fleet("invite", name)
    fleet("invite", "hub", "--broker", f"mqtts://127.0.0.1:{meter_port}")
    shutil.copy("broker/broker-ca.crt", "keys/coordinator")
    Path("coordinator.toml").write_text(
        f'broker.url = "mqtts://127.0.0.1:{broker_port}"\nschedule.retry_s = 0.5'
    )
    Path("hub/labelled").mkdir(parents=True)
    write_conn_log(ward_flows(3000), Path("hub/labelled/conn.log"))
    Path("hub/gateway.toml").write_text(
        'profile = "pi-zero-2w"\nstate = "state"\nlearning = {own = false, labelled = "labelled"}'
    )
    for name in ("hub", *peers):
        run("gateway", "join", f"{name}.invite", "--into", name)


def _peer(name, url, **options):
    identity = load_identity(keys := Path(name, "keys"), "gateway")
    cells, labels = rows(ord(name))
    site, unobserved = Site(FLOWS, cells, labels), Unobserved()

    def work(task):
        if task.kind in (LABELS, SKETCH):
            return Contribution(np.zeros(task.counts_size, int))
        unobserved.add(cells[labels == "benign"])
        return (unobserved if task.kind == "observe" else site).work(task)

    return Participant(
        identity, broker_of(url, keys, identity), work=work, on_release=len, **options
    )


def _is_waiting(link):
    """Runs the link's timers, and returns whether the broker owes it an answer."""
    link._tick()
    client = link._client
    return bool(client and (not link.connected or client._ping_t or link._unacknowledged))


def measure(scenario, days):
    """Run in an empty folder. `down` and `revoked` begin once the gateway is online."""
    (port,), peers = free_ports(1), SCENARIOS[scenario]
    with ExitStack() as stack:
        ahead = stack.enter_context(_adjustable_clock())
        stack.enter_context(patch.object(Trainer, "_run_in_process", _train_here))
        meter = stack.enter_context(Meter(port))
        _set_up(port, meter.server_address[1], peers)
        broker = stack.enter_context(mosquitto(Path("broker"), port))
        coordinator = stack.enter_context(ExitStack())
        service = coordinator.enter_context(Service(load_settings(Path("coordinator.toml"))))
        hub = stack.enter_context(Gateway.from_config("hub/gateway.toml"))
        membership = hub._membership
        members, links = [membership._participant], [membership._participant._link]
        wait_until(lambda: members[0].online)
        if peers:
            executor = stack.enter_context(ThreadPoolExecutor(1))
            shared = {"loop": stack.enter_context(EventLoop()), "executor": executor}
            url = service.settings.broker.url
            service.policy.pause(True)  # or the first three to arrive would become partners
            members += [
                stack.enter_context(_peer(name, url, heartbeat_s=1800, **shared)) for name in peers
            ]
            wait_until(lambda: len(service.presence.ready()) == len(members))
            service.policy.pause(False)
            links = [party._link for party in (*members, service.rounds)]
        else:
            coordinator.close()
        if scenario == "revoked":
            fleet("revoke", "hub")
            broker.process.send_signal(signal.SIGHUP)
            wait_until(lambda: "Not authorized" in members[0].problem)

        def is_busy():
            waiting = [link._loop.call(lambda link=link: _is_waiting(link)) for link in links]
            if not peers:
                return any(waiting)
            unanswered = any(it._member.heartbeat_timer._attempts for it in members)
            rounds = service.rounds
            working = rounds._round_lock.locked() or rounds._server.sessions.deliveries._pending
            return any(waiting) or unanswered or working

        flows = json_lines(ordinary()).splitlines()[:500]
        step_s = _STEP_S if peers else _RETRY_STEP_S
        for step in range(round(days * _DAY_S / step_s)):
            ahead["seconds"] += step_s
            if step % (_DAY_S // step_s) == 0:
                for flow in flows:
                    hub.submit(json.loads(flow) | {"ts": time.time()})
                for peer in members[1:]:  # new traffic is what makes the fleet observe and train
                    peer.report(HeartbeatStatus(flows=step + 1))
            if step % (hub.settings.limits.heartbeat_s // 4 // step_s) == 0:
                membership._report()  # its thread sleeps by the real clock
            while is_busy():
                time.sleep(0.0005)
        result = {
            "measured_mb": round(sum(meter.bytes.values()) / 1e6, 2),
            "own_estimate_mb": round(members[0].link_bytes / 1e6, 2),
            "connections": len(meter.bytes),
        }
        if peers:
            rounds = Counter({" ".join(key): n for key, n in service.round_log.totals.items()})
            result |= {"rounds": rounds, "live_release": service.rounds.registry.last_release[1]}
            result["its_release"] = membership._models.release[1]
            result["activity"] = service.activity
        return result


@click.command(help=__doc__)
@click.argument("scenarios", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--days", type=float, default=30)
def main(scenarios, days):
    logging.disable(logging.WARNING)
    for scenario in scenarios or SCENARIOS:
        with TemporaryDirectory() as folder:
            os.chdir(folder)
            click.echo(f"{scenario}: {json.dumps(measure(scenario, days))}")


if __name__ == "__main__":
    main()
