"""The list of a site's devices, for the command line, reports and the console."""

from collections import defaultdict
from typing import Literal

from msgspec import Struct

from edge_sdk.devices.addresses import Scope, pack
from edge_sdk.devices.baseline import Baseline, BehaviourReport
from edge_sdk.devices.behaviours import Standing
from edge_sdk.devices.description import Description
from edge_sdk.devices.fleet_knowledge import UNCOMMON
from edge_sdk.devices.identity import KnownDevice
from edge_sdk.devices.services import is_unassigned
from edge_sdk.devices.vendors import vendors_of
from edge_sdk.errors import InputError
from edge_sdk.incidents.devices import Device, Directory, as_network, spelling
from edge_sdk.incidents.wording import finding_in_words, service_of, time_in_words
from edge_sdk.text import counted, listed, quoted

DeviceChange = Literal["forget", "relearn"]

_EXAMPLES, _LISTED_PORTS = 3, 5


class InventoryEntry(Struct, kw_only=True):
    """One device. Times are in seconds since 1970.

    Attributes:
        addresses: The one that it is known by comes first.
        name: The operator's, or else its id, or else what it calls itself.
        talks_to: Each peer and service that it calls, as in `mqtt.ward.example tcp/8883`.
        findings: What an analyst should look at, in a sentence each.
        state: `learned`, `learning`, or `brief` if it was seen too briefly to be followed.
    """

    mac: str
    addresses: list[str]
    name: str
    vendor: str = ""
    type: str
    first_seen: float
    last_seen: float
    talks_to: list[str] = []
    findings: list[str] = []
    location: str = ""
    owner: str = ""
    general_purpose: bool = False
    state: str = "brief"


class SharedDevice(InventoryEntry, kw_only=True):
    """An entry as a site shares it. `last_seen` is 0 if that was within a day.

    Attributes:
        labels: What incidents may call it, apart from its addresses.
        peers: The length of `talks_to` before it was cut short.
    """

    labels: list[str] = []
    peers: int = 0

    @property
    def label(self) -> str:
        return self.name or next(iter(self.addresses), self.mac)


def inventory(baseline: Baseline, directory: Directory) -> list[InventoryEntry]:
    """Every local host that has been seen, by address. Call it on the baseline's thread."""
    baseline.observer.catch_up(baseline.clock)
    table = baseline.catalogue.devices
    answers, entries = _answers(baseline), []
    for device in _known_devices(baseline):
        entries.append(entry := _entry(baseline, directory, device))
        entry.last_seen = max(entry.last_seen, answers.get(device.key, (0, 0))[1])
    # A resolver or a time server may give only answers that are too short to make it a device.
    for address, times in answers.items():
        if address not in table.by_key and address not in table.by_address and as_network(address):
            entries.append(
                _stated_entry(directory.entry_for(address, "", ""), "", [address], *times)
            )
    for mac, request in table.unaddressed():
        said, stated = request.description or Description(), directory.entry_for("", mac, "")
        entry = _stated_entry(stated, mac, [], request.first, request.last)
        entry.name = entry.name or said.host_name
        entry.type = entry.type or next(iter(said.types(mac)), "")
        entries.append(entry)
    vendors = vendors_of(each.mac for each in entries)
    for entry in entries:
        entry.vendor = vendors.get(entry.mac, "")
    return sorted(entries, key=lambda e: (pack(e.addresses[0]) if e.addresses else b"~", e.mac))


def _known_devices(baseline: Baseline) -> list[KnownDevice]:
    """The confirmed devices and the brief ones. One that has lost its address has its MAC."""
    return [*baseline.devices(), *baseline.catalogue.devices.brief()]


def change_device(baseline: Baseline, directory: Directory, word: str, change: DeviceChange) -> str:
    """Forget a device, or learn it afresh. Returns a sentence that says so."""
    device = _find_device(baseline, directory, word)
    who = f"{device.address} ({device.mac})" if device.mac else device.address
    if change == "forget":
        baseline.forget(device)
        return f"{who} is forgotten, and will be a new device if it is seen again"
    baseline.relearn(device)
    return f"{who} is learned afresh, for the next {time_in_words(baseline.catalogue.period_s)}"


def _find_device(baseline: Baseline, directory: Directory, word: str) -> KnownDevice:
    """By its address, MAC, id or name. Raises `InputError` unless there is exactly one."""
    table, spelled = baseline.catalogue.devices, spelling(word.strip())
    if device := table.by_address.get(spelled) or table.by_hardware.get(spelled):
        return device
    named = [
        each
        for each in _known_devices(baseline)
        if spelled.lower() in directory.labels_of(each.address, each)
    ]
    if len(named) == 1:
        return named[0]
    if named:
        addresses = listed([each.address for each in named])
        raise InputError(f"{quoted(word)} names several devices: give one of {addresses}")
    raise InputError(f"no known device has the address, MAC, id or name {quoted(word)}")


def _stated_entry(
    stated: Device | None, mac: str, addresses: list[str], first: float, last: float
) -> InventoryEntry:
    entry = InventoryEntry(
        mac=mac, addresses=addresses, name="", type="", first_seen=first, last_seen=last
    )
    if stated:
        entry.name, entry.type = stated.name, stated.type
        entry.location, entry.owner = stated.location, stated.owner
    return entry


def _entry(baseline: Baseline, directory: Directory, device: KnownDevice) -> InventoryEntry:
    catalogue, said = baseline.catalogue, device.description or Description()
    times = catalogue.devices.times.rows[device.slot]
    addresses = sorted(device.addresses, key=lambda each: each != device.address)
    stated = directory.entry_for(device.address, device.mac, device.id)
    entry = _stated_entry(
        stated, device.mac, addresses, device.first_seen, float(times["last_seen"])
    )
    entry.name = entry.name or device.id or said.host_name or said.application
    entry.type, entry.general_purpose = device.type, device.general_purpose
    if times["confirmed"]:
        entry.state = "learning" if catalogue.is_learning(device, baseline.clock) else "learned"
    behaviours = baseline.behaviours_of(device)
    entry.talks_to = _calls([each for each in behaviours if not each.behaviour.inbound])
    if looks_like := baseline.findings.get(device.key):
        found = [each for each in behaviours if each.standing is Standing.FINDING]
        what = finding_in_words(looks_like)
        if looks_like == UNCOMMON:
            what = "does what its model does not elsewhere in the fleet"
        entry.findings.append(what + _some(found))
    slots, rows = catalogue.profiles[device].slots, catalogue.table.rows
    new = [each for each in behaviours if each.standing is Standing.NEW]
    convicted = [each for each in new if rows["convicted"][slots[each.behaviour]]]
    unreviewed = [each for each in new if not rows["convicted"][slots[each.behaviour]]]
    if convicted:
        entry.findings.append(f"an intrusion{_some(convicted)}")
    if unreviewed:
        entry.findings.append(counted(len(unreviewed), "unreviewed change") + _some(unreviewed))
    if times["is_silent"]:
        entry.findings.append("silent, though it is usually always on")
    return entry


def _answers(baseline: Baseline) -> dict[str, tuple[float, float]]:
    """For each local peer that has answered calls: the times of the first and the last."""
    catalogue, answers = baseline.catalogue, dict[str, tuple[float, float]]()
    rows = catalogue.table.rows
    answered = (rows["totals"][:, 0] > rows["totals"][:, -1]) & (rows["failing"][:, 0] == 0)
    for slot in (answered & (rows["direction"] == Scope.LOCAL)).nonzero()[0].tolist():
        peer = catalogue.behaviours[slot].peer
        first, last = rows["first_seen"].item(slot), rows["last_end"].item(slot)
        earliest, latest = answers.get(peer, (first, last))
        answers[peer] = min(first, earliest), max(last, latest)
    return answers


def _calls(reports: list[BehaviourReport]) -> list[str]:
    """A media relay takes another port for each session, so such ports are listed as one."""
    calls, sessions = set(), defaultdict(set)
    for each in reports:
        proto, port = each.behaviour.proto, each.behaviour.port
        if is_unassigned(proto, port) and each.standing in (Standing.KNOWN, Standing.ROAMING):
            sessions[f"{each.peer} {proto}/*"].add(_words(each))
        else:
            calls.add(_words(each))
    for any_port, listed_ports in sessions.items():
        calls |= {any_port} if len(listed_ports) > _LISTED_PORTS else listed_ports
    return sorted(calls)


def _words(report: BehaviourReport) -> str:
    behaviour = report.behaviour
    service = service_of(behaviour.proto, behaviour.port)
    return f"{'from ' if behaviour.inbound else ''}{report.peer} {service}"


def _some(reports: list[BehaviourReport]) -> str:
    more = f" and {len(reports) - _EXAMPLES:,} more" if len(reports) > _EXAMPLES else ""
    return f": {', '.join(map(_words, reports[:_EXAMPLES]))}{more}" if reports else ""
