"""Puts what is new for a device into words, and says which changes have one cause."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from edge_sdk.devices.addresses import Scope, network_of
from edge_sdk.devices.baseline import Baseline, BehaviourReport
from edge_sdk.devices.behaviours import TIME_SERVERS, Naming, Novelty, Standing
from edge_sdk.devices.fleet_knowledge import UNCOMMON, Prevalence
from edge_sdk.devices.identity import DeviceEvent, KnownDevice
from edge_sdk.devices.measures import HOUR
from edge_sdk.devices.services import kind_of
from edge_sdk.flows.layout import Batch
from edge_sdk.incidents.devices import Directory
from edge_sdk.incidents.events import IncidentKind
from edge_sdk.incidents.wording import finding_in_words, labelled, service_of, time_in_words
from edge_sdk.text import format_utc, in_prose

Key = tuple[object, ...]

_LISTED_PEERS = 4
_CLOUD = ("web", "messaging", "names")  # the kinds of service that makers' servers usually offer
_MANY_ARRIVALS = 8  # so many new devices at once are a delivery, or a network newly watched
_TOGETHER_S = HOUR  # silences and outages that begin about this close have one cause


@dataclass(slots=True)
class Change:
    """One thing that is new, at one or more devices.

    Attributes:
        devices: Each one's name and address.
        what: The rest of a sentence that begins with the devices.
        keys: Changes that share a key are one incident. The first key identifies the change.
        follows: It also joins an incident that has one of these keys, and prefers those.
        other: The peer, for a change that a flow showed.
        event: How an answer names it, for a change that no flow showed.
        background: Returns a sentence on what else the device has done.
        remark: What else is new about it, as a sentence.
        is_suspicious: Firmware seldom does this, and malware often does.
        prevalence: Of the behaviour, among the fleet's devices of this type.
    """

    kind: IncidentKind
    devices: dict[str, str]
    what: str
    keys: list[Key]
    ts: float
    follows: list[Key] = field(default_factory=list)
    other: str = ""
    event: str = ""
    background: Callable[[], str] = str
    remark: str = ""
    is_suspicious: bool = False
    prevalence: Prevalence = Prevalence.UNKNOWN

    def sentence(self, period: float = 0, after: "Change | None" = None) -> str:
        """It does not repeat the devices or the remark of a change that it comes `after`."""
        devices = in_prose([labelled(*each) for each in self.devices.items()], 3)
        remark = "" if after and after.remark == self.remark else self.remark
        if after and after.devices == self.devices:
            devices = "It also" if len(self.devices) == 1 else "They also"
        every = f", every {time_in_words(period)}" if period else ""
        return f"{devices} {self.what}{every}. {remark}".rstrip()


def device_key(name: str) -> Key:
    return "device", name


def server_key(name: str) -> Key:
    return "server", name


class ChangeMaker:
    """Makes each `Change` of one batch."""

    def __init__(self, baseline: Baseline, directory: Directory) -> None:
        self._baseline, self._directory = baseline, directory

    def of_flow(self, flows: Batch, row: int) -> Change:
        """For the first flow of a new behaviour."""
        subject, address, other, host, name, src_ip, dst_ip = (
            flows[column].item(row)
            for column in ("subject", "address", "other", "host", "name", "src_ip", "dst_ip")
        )
        new = self._baseline.describe(flows["slot"].item(row))
        service = service_of(flows["proto"].item(row), flows["dst_port"].item(row))
        inbound, unknown = subject != host, flows["unknown_source"].item(row)
        if inbound:
            first = new.novelty is Novelty.FIRST_INBOUND
            connection = "a first inbound connection" if first else "a connection"
            what, remark = f"accepted {connection} from {src_ip}, on the Internet, on {service}", ""
        else:
            what, remark = _call_in_words(new, name, dst_ip, service)
        change = Change(
            "change",
            {subject: address},
            what,
            [("behaviour", unknown, inbound, service, other)],
            flows["ts"].item(row),
            other=other,
            remark=remark,
            is_suspicious=not unknown and _is_suspicious(new),
        )
        if unknown:
            change.follows = [("unknown", subject)]
            return change
        if new.device:
            change.background = partial(self.history, new.device)
            change.prevalence = self._baseline.catalogue.prevalence(new.device, new.behaviour)
            if not inbound and (former := self._former_server(new)):
                change.keys.append(server_key(former))
        change.keys.append(device_key(subject))
        if new.device and change.prevalence is Prevalence.COMMON:
            change.keys.append(("update", new.device.type))
        change.follows = [("new", subject), ("new", other)]
        return change

    def of_event(self, event: DeviceEvent) -> Change:
        device = event.device
        name = self._name(device) if device else event.detail
        address = device.address if device else ""
        keys: list[Key] = [(event.kind, name)]
        change = Change(event.kind, {name: address}, "", keys, event.ts)  # type: ignore[arg-type]
        began = event.ts - event.seconds
        when, period = format_utc(began, "%Y-%m-%d %H:%M UTC"), began // _TOGETHER_S
        if event.kind == "outage":
            server = self._baseline.describe(event.behaviour).behaviour
            change.what = f"stopped answering on {service_of(server.proto, server.port)} at {when}"
            change.event = f"the outage of {name}"
            keys.append(server_key(name))
            if server.scope is Scope.INTERNET:
                keys += [("Internet outage", period + n) for n in (0, 1)]
        elif event.kind == "silent":
            change.what, change.event = f"went silent at {when}", f"the silence of {name}"
            subnet = network_of(address)
            keys[:] = [*(("silent", subnet, period + n) for n in (0, 1)), server_key(name)]
            keys.append(device_key(name))
        elif event.kind == "takeover":
            change.devices[name] = event.address
            change.what = f"had its address taken over by another MAC address, {event.detail}"
            change.event = f"the use of {name}'s address by {event.detail}"
            keys[:] = [("takeover", event.address, event.detail), *keys]
            keys.append(("takeover by", event.detail))
        elif event.kind == "finding":
            found = self._baseline.describe(event.behaviour)
            change.other = self._peer(found)
            service = service_of(found.behaviour.proto, found.behaviour.port)
            change.what = f"has used {change.other} on {service} since it was first watched"
            if event.detail == UNCOMMON:
                change.prevalence = Prevalence.UNCOMMON
            else:
                change.remark = f"It {finding_in_words(event.detail)}."
        elif device:
            change.what = "appeared on the network"
            change.background = partial(self._first_steps, device)
            keys[:], change.follows = [("new", name), device_key(name)], [("unknown", name)]
            if device.type:
                keys.insert(0, ("new type", device.type))
            if self._arrivals_with(device) >= _MANY_ARRIVALS:
                keys[:0] = [("arrivals", period + n) for n in (0, 1)]
        return change

    def history_at(self, slot: int) -> Callable[[], str]:
        """`history`, for the device that has this behaviour."""
        device = self._baseline.describe(slot).device
        return partial(self.history, device) if device else str

    def history(self, device: KnownDevice) -> str:
        baseline = self._baseline
        if not self._exists(device) or baseline.catalogue.is_learning(device, baseline.clock):
            return ""
        peers = self._peers(device)
        if not peers or device.general_purpose:
            return ""
        only = "only " if len(peers) <= _LISTED_PEERS else ""
        watched = time_in_words(baseline.watched_s(device))
        return f"In {watched} it had used {only}{in_prose(peers, _LISTED_PEERS)}."

    def _first_steps(self, device: KnownDevice) -> str:
        if not self._exists(device):
            return ""
        parts = [f"Its type is {device.type}."] if device.type else []
        if peers := self._peers(device):
            parts.append(f"So far it has used {in_prose(peers, _LISTED_PEERS)}.")
        if device.general_purpose:
            parts.append("It talks to many Internet hosts, as a workstation does.")
        return " ".join(parts)

    def _arrivals_with(self, device: KnownDevice) -> int:
        times = self._baseline.catalogue.devices.times.rows
        apart = abs(times["watched_from"] - times["watched_from"][device.slot])
        return int((times["confirmed"] & (apart < _TOGETHER_S)).sum())

    def _exists(self, device: KnownDevice) -> bool:
        return self._baseline.catalogue.devices.by_key.get(device.key) is device

    def _learned(self, device: KnownDevice) -> list[BehaviourReport]:
        every = self._baseline.behaviours_of(device)
        return [b for b in every if b.standing is Standing.KNOWN and not b.behaviour.inbound]

    def _peers(self, device: KnownDevice) -> list[str]:
        learned = (b for b in self._learned(device) if b.behaviour.scope is not Scope.GROUP)
        # Names tell a reader most, and bare networks least.
        ranked = sorted(learned, key=lambda b: (not b.behaviour.is_named, "/" in b.behaviour.peer))
        peers = {each.behaviour.peer: each for each in ranked}
        return [self._peer(b) if n < _LISTED_PEERS else "" for n, b in enumerate(peers.values())]

    def _former_server(self, new: BehaviourReport) -> str:
        """The peer that the device last used for this service, which may have moved."""
        if new.novelty is not Novelty.PEER or not new.device:
            return ""
        service = new.behaviour.service
        same = [each for each in self._learned(new.device) if each.behaviour.service == service]
        return self._peer(max(same, key=lambda each: each.last_seen)) if same else ""

    def _peer(self, report: BehaviourReport) -> str:
        local = self._baseline.catalogue.devices.by_key.get(report.behaviour.peer)
        return self._name(local) if local else report.peer

    def _name(self, device: KnownDevice) -> str:
        return self._directory.name_of(device)


def _is_suspicious(new: BehaviourReport) -> bool:
    """A bare address or forged name, a host's first caller, or an odd service on the Internet."""
    if new.naming in (Naming.UNNAMED, Naming.FORGED):
        return True
    behaviour = new.behaviour
    if new.novelty is Novelty.FIRST_INBOUND:
        return behaviour.inbound or not (new.device and new.device.general_purpose)
    is_odd = behaviour.proto == "tcp" and kind_of(behaviour.proto, behaviour.port) not in _CLOUD
    return is_odd and behaviour.scope is Scope.INTERNET and new.novelty >= Novelty.PEER_AND_SERVICE


def _call_in_words(new: BehaviourReport, name: str, address: str, service: str) -> tuple[str, str]:
    """What the device did, and a remark on it."""
    peer, remark = labelled(name, address), ""
    if new.naming is Naming.FORGED:
        peer, remark = address, f"It gave the name {name}, which never had that address."
    elif not name and new.behaviour.scope is Scope.INTERNET and new.peer != TIME_SERVERS:
        peer += " (no name)"
    if new.novelty is Novelty.FIRST_INTERNET:
        remark = "This is a first contact with the Internet."
    elif new.novelty is Novelty.FIRST_INBOUND and not new.behaviour.inbound:
        remark = "It is that host's first inbound connection."
    elif new.novelty is Novelty.SERVICE and not remark:
        remark = "The peer is known, but the service is new."
    return f"began to call {peer} on {service}", remark
