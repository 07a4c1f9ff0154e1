"""A gateway's sources of flows, and the alarms for a source that is silent, lagging or faulty."""

import os
import time
from collections import deque

from edge_sdk.errors import InputError
from edge_sdk.flows import Batch, Flow, LiveCapture, LogFollower, Problem, stack_flows
from edge_sdk.flows.clock import StreamClock
from edge_sdk.flows.feed import FAULTS, FeedHealth
from edge_sdk.flows.flow import unknown_keys
from edge_sdk.flows.payloads import NameOptions, PayloadReader
from edge_sdk.flows.problems import Tally
from edge_sdk.flows.submitted import Record, RecordLike, parse_record
from edge_sdk.flows.summary import FeedSummary
from edge_sdk.gateway.database import GatewayDatabase
from edge_sdk.service.gateway_settings import Input, Limits
from edge_sdk.service.health import Health
from edge_sdk.text import listed

_BACKLOG_BYTES = 64 << 20
_LOSS_STANDS_S = 300
_MAX_UNKNOWN_KEYS = 32


class FlowSource:
    """Call it from one thread.

    Attributes:
        summary: What it has held.
        busy: More flows may be ready now, even if `poll` returned none.
        can_wait: Its flows are not lost if it is polled late.
    """

    can_wait = False

    def __init__(self, name: str, health: Health) -> None:
        self.name, self.flows, self.busy = name, 0, False
        self._health = health
        self.summary = FeedSummary()
        self._feed = FeedHealth(self.summary)
        # Most logs hold other events too, so those are named only if no flow comes.
        self._noted = {"passed over"}
        self._last_flow_at, self._last_error = time.monotonic(), ""

    def poll(self, *, final: bool = False) -> Batch | None:
        batch = self._next(final)
        if batch:
            self.flows += len(batch["ts"])
            self._last_flow_at = time.monotonic()
            self._health.clear_alarm("silent input", of=self.name)
            batch = self._sound_flows(batch)
        return batch

    def _sound_flows(self, batch: Batch) -> Batch | None:
        """Withhold the flows that a fault of the sensor distorts, and report the fault once."""
        summary, faults = self.summary, set(self.summary.faults)
        sound = self._feed.check(batch)
        for fault in faults ^ summary.faults.keys():
            subject = f"{self.name}: {fault}"
            if fault in faults:
                self._health.clear_alarm("faulty input", of=subject)
            else:
                message = f"{self.name}: {FAULTS[fault]}"
                self._health.raise_alarm("faulty input", message, of=subject)
        if (withheld := len(batch["ts"]) - len(sound["ts"])) and not summary.faults:
            message = f"{self.name}: left out flows with bytes but no packets"
            self._health.count_loss("input", message, withheld)
        return sound if len(sound["ts"]) else None

    def check(self, silence_s: float) -> None:
        notes = self.summary.notes()
        for kind in notes.keys() - self._noted:
            self._noted.add(kind)
            self._health.notify("input", f"{self.name}: {notes[kind]}; `status` counts any more")
        if time.monotonic() - self._last_flow_at > silence_s:
            message = f"no flow has come from {self.name} for {silence_s / 60:.3g} minutes"
            if "passed over" in notes:
                message += f"; {notes['passed over']}"
            self._health.raise_alarm("silent input", message, of=self.name)

    def save_position(self, database: GatewayDatabase) -> None:
        """Store the read position."""

    def close(self) -> None:
        """Release its files and sockets."""

    def _next(self, final: bool) -> Batch | None:
        raise NotImplementedError

    def _report(self, problem: Problem) -> None:
        self._last_error = str(problem) if problem.lost else self._last_error
        self._health.count_loss("input", str(problem), problem.lost)


class SubmittedSource(FlowSource):
    """Records from `Gateway.submit` and the socket. Any thread may `offer`.

    Attributes:
        extra_room: For a device's address, MAC or id: the share by which its flows may overfill
            the queue. A flow that was taken is never shed later.
    """

    def __init__(self, limits: Limits, health: Health, naming: NameOptions) -> None:
        super().__init__("the firmware", health)
        self._queue: deque[Record] = deque()
        self.extra_room: dict[str, float] = {}
        self._reader = PayloadReader(naming["names"], naming["on_announcement"])
        self._tally = Tally(self.name, self._report)
        self._limits, self._named_keys = limits, set[str]()
        self._times = StreamClock(self.summary, live=True)

    def offer(self, given: RecordLike) -> bool:
        """False if the queue is full. Raises `InputError` unless it is a valid record."""
        record = parse_record(given)
        if isinstance(record, Flow) and len(self._named_keys) < _MAX_UNKNOWN_KEYS:
            self._name_unused_keys(given)
        fullness = len(self._queue) / self._limits.queue_flows
        if fullness >= 1 and fullness >= 1 + self._extra_room_for(record):
            self._health.count_loss("overload", "flows came faster than they could be scored", 1)
            return False
        self._queue.append(record)
        return True

    def close(self) -> None:
        del self._tally  # it refers back to this source

    def _name_unused_keys(self, flow: RecordLike) -> None:
        if new := sorted(unknown_keys(flow) - self._named_keys)[:_MAX_UNKNOWN_KEYS]:
            self._named_keys.update(new)
            message = f"submitted flows have keys that are not used: {listed(new)}"
            self._health.notify("input", message, "low")

    def _extra_room_for(self, record: Record) -> float:
        keys = (record.src_ip, record.src_mac, record.device) if isinstance(record, Flow) else ()
        return max((self.extra_room.get(key, 0) for key in keys if key), default=0)

    def _next(self, final: bool) -> Batch | None:
        flows = []
        for _ in range(min(len(self._queue), self._limits.batch_flows)):
            if isinstance(record := self._queue.popleft(), Flow):
                flows.append(record)
            else:
                self._reader.take(record)
        self._reader.report(self._tally)
        self.busy = bool(self._queue)
        if not flows:
            return None
        return self._reader.names.name_flows(self._times.correct(stack_flows(flows)))


class LogSource(FlowSource):
    can_wait = True

    def __init__(
        self, settings: Input, database: GatewayDatabase, health: Health, naming: NameOptions
    ) -> None:
        super().__init__(str(settings), health)
        self._key = f"position {settings}"

        def follow(position: bytes | None) -> LogFollower:
            return LogFollower(
                self.name,
                position,
                on_problem=self._report,
                link_bytes=settings.link_bytes,
                summary=self.summary,
                **naming,
            )

        try:
            self._follower = follow(database.value(self._key, b"") or None)
        except InputError as error:
            self._follower = follow(None)
            health.raise_alarm("damaged state", f"{error}; reading it from the start", of=self.name)
        self._position, self._absent = b"", False

    def check(self, silence_s: float) -> None:
        super().check(silence_s)
        # A mistyped name looks the same as a file that the sensor has not created yet.
        absent = not self.flows and not os.path.exists(self.name)  # noqa: PTH110 (it never raises)
        if self._absent and not absent:
            self._health.clear_alarm("silent input", of=self.name)
        self._absent = absent
        if absent or (self._last_error and not self.flows):
            cause = self._last_error or f"{self.name} was not found; waiting for it"
            self._health.raise_alarm("silent input", f"no flow can be read: {cause}", of=self.name)
        if self._follower.backlog_bytes > _BACKLOG_BYTES:
            self._health.raise_alarm("backlog", f"detection lags behind {self.name}", of=self.name)
        else:
            self._health.clear_alarm("backlog", of=self.name)

    def save_position(self, database: GatewayDatabase) -> None:
        if (position := self._follower.position) != self._position:
            self._position = position
            database.put("state", self._key, position)

    def close(self) -> None:
        self._follower.close()
        del self._follower  # it refers back to this source

    def _next(self, final: bool) -> Batch | None:
        batch = None if final else self._follower.poll()
        self.busy = batch is not None
        return batch


class InterfaceSource(FlowSource):
    def __init__(
        self, settings: Input, limits: Limits, health: Health, naming: NameOptions
    ) -> None:
        super().__init__(settings.interface, health)
        self._capture = LiveCapture(
            self.name,
            on_problem=self._report,
            buffer_bytes=limits.capture_mb << 20,
            summary=self.summary,
            **naming,
        )
        self._noted.clear()  # Any packet that cannot be read may be part of a flow.
        self._dropped, self._dropped_at = 0, 0.0

    def fileno(self) -> int:
        return self._capture.fileno()

    def check(self, silence_s: float) -> None:
        super().check(silence_s)
        if (dropped := self._capture.dropped) > self._dropped:
            self._dropped, self._dropped_at = dropped, time.monotonic()
            message = (
                f"packets come to {self.name} faster than they are read, and {dropped:,} have "
                "been lost: mirror less traffic, or raise limits.capture_mb if it comes in bursts"
            )
            self._health.raise_alarm("packet loss", message, of=self.name)
        elif time.monotonic() - self._dropped_at > _LOSS_STANDS_S:
            self._health.clear_alarm("packet loss", of=self.name)

    def close(self) -> None:
        self._capture.close()
        del self._capture  # it refers back to this source

    def _next(self, final: bool) -> Batch | None:
        batch = self._capture.flush() if final else self._capture.poll()
        self.busy = not final and self._capture.busy
        return batch
