"""Kills a party at an exact stage of a round, and watches the coordinator's memory."""

import queue
import re
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from bench.processes import ProcessFleet
from bench.ward import ward_flows
from edge_sdk.errors import FleetError
from edge_sdk.features.extract import Extractor
from edge_sdk.flows import FLOWS
from edge_sdk.keyfiles import load_identity
from edge_sdk.learn.site import Site
from edge_sdk.participant import Participant
from edge_sdk.protocol.envelope import Envelope, Kind
from edge_sdk.protocol.messages import STAGES, Stage
from edge_sdk.transport import Broker

VICTIMS = ("coordinator", "broker", "gateways")
_PUBLISH = 3


def _packets(stream: BufferedIOBase) -> Iterator[tuple[bytes, Kind | None]]:
    """Each MQTT packet, with the kind of fedward message that it publishes, if any."""
    while head := stream.read(2):
        while head[-1] & 0x80 and (more := stream.read(1)):
            head += more
        body = stream.read(sum((byte & 0x7F) << 7 * n for n, byte in enumerate(head[1:])))
        kind = None
        if head[0] >> 4 == _PUBLISH:
            start = 2 + int.from_bytes(body[:2], "big") + 2 * bool(head[0] & 6)
            with suppress(Exception):  # cut short by a kill
                kind = Envelope.parse(body[start:]).header.kind
        yield head + body, kind


@contextmanager
def _tapped(port: int, on_send: Callable[[Kind], None]) -> Iterator[int]:
    """A port that leads to the broker's. Each message waits there until `on_send` returns."""

    class Tap(socketserver.StreamRequestHandler):
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as broker:
                broker.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self.carry_back, args=[broker], daemon=True).start()
                for packet, kind in _packets(self.rfile):
                    if kind is not None:
                        on_send(kind)
                    broker.sendall(packet)
                broker.shutdown(socket.SHUT_RDWR)

        def carry_back(self, broker: socket.socket) -> None:
            with suppress(OSError):
                while received := broker.recv(1 << 16):
                    self.request.sendall(received)
            with suppress(OSError):
                self.request.shutdown(socket.SHUT_RDWR)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tap) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def survive_kills(fleet: ProcessFleet, kills: Sequence[tuple[str, Stage]]) -> dict[str, Any]:
    """Train a first release in peace, then go on training while each victim dies in its stage.

    Raises:
        FleetError: A gateway stopped detecting, no candidate came of it, or the record is wrong.
    """
    armed: dict[Kind, list[str]] = {}
    dead: queue.SimpleQueue[list[str]] = queue.SimpleQueue()

    def strike(kind: Kind) -> None:
        if names := armed.pop(kind, None):
            fleet.kill(*names)
            dead.put(names)

    def settings(rounds: int) -> str:
        schedule = "retry_s = 0.5\ndeadline_s = 120\nstage_deadline_s = 5"
        return f"[schedule]\n{schedule}\n[training]\nrounds = {rounds}\nlocal.steps = 100"

    with _tapped(fleet.port, strike) as port:
        fleet.configure(settings(2), port=port)
        fleet.start(*fleet.gateways)
        fleet.until("the gateways to start", lambda: all(map(fleet.status, fleet.gateways)))
        fleet.start("coordinator", "broker")
        fleet.wait_for_release(1)
        fleet.kill("coordinator")
        fleet.configure(settings(len(kills) + 1), port=port)
        fleet.start("coordinator")
        third = fleet.gateways[: len(fleet.gateways) // 3]
        for number, (victim, stage) in enumerate(kills):
            armed[STAGES[stage][0]] = third if victim == "gateways" else [victim]
            if not number:
                fleet.until("the coordinator", lambda: fleet.api("train", "POST"))
            fleet.until(f"the {stage} stage", dead.qsize)
            names = dead.get()
            fleet.check_detection([name for name in fleet.gateways if name not in names])
            fleet.start(*names)
        fleet.wait_for_release(2)
        fleet.check_detection(fleet.gateways)
        fleet.check_record()
        rounds = fleet.api("rounds?limit=1000")
        return {
            "kills": len(kills),
            "rounds": len(rounds),
            "unfinished": [each["problem"] for each in rounds if each["state"] != "finished"],
            "second_candidate": fleet.api("releases/2")["state"],
            "steps": [each["step"] for each in rounds[::-1] if each["run"] == 2 and each["step"]],
        }


def memory_over(fleet: ProcessFleet, rounds: int) -> dict[str, float]:
    """The coordinator's resident megabytes after each fifth of a run. Gateways are threads here."""
    fleet.configure(
        f"[schedule]\nretry_s = 0.5\n[training]\nrounds = {2 * rounds}\nlocal.steps = 1"
    )
    fleet.start("broker", "coordinator")
    broker, resident = Broker.parse(f"mqtt://127.0.0.1:{fleet.port}"), {}
    with ExitStack() as stack:
        for seed, name in enumerate(fleet.gateways):
            ward = ward_flows(2000, seed)
            site = Site(FLOWS, Extractor(FLOWS).extract(ward).cells, ward["label"])
            identity = load_identity(fleet.folder / "keys" / name, "gateway")
            stack.enter_context(
                Participant(identity, broker, work=site.work, on_release=lambda _: None)
            )
        for fifth in range(1, 6):
            _wait_for_round(fleet, done := rounds * fifth // 5)
            status = Path(f"/proc/{fleet.processes['coordinator'].pid}/status").read_text()
            if not (found := re.search(r"VmRSS:\s*(\d+)", status)):
                raise FleetError("the coordinator has ended")
            resident[f"after_{done}_rounds"] = int(found[1]) * 1024 / 1e6
    return resident


def _wait_for_round(fleet: ProcessFleet, number: int) -> None:
    fleet.until(f"round {number}", lambda: fleet.api(f"rounds/{number + 1}"), 60 + number)
