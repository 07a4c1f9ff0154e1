"""A baseline as bytes. It names addresses and servers, so it must stay at the site."""

import zlib
from functools import lru_cache
from itertools import islice
from operator import attrgetter

import msgspec
import numpy as np
from msgspec import Struct, msgpack
from numpy.typing import NDArray

from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.behaviours import Behaviour, Standing
from edge_sdk.devices.catalogue import Profile
from edge_sdk.devices.description import Description
from edge_sdk.devices.identity import KnownDevice, LeaseRequest
from edge_sdk.devices.measures import SHARED_COUNTERS
from edge_sdk.errors import InputError, decode_versioned

FORMAT_VERSION = 2
"""Version 1 is `Habits`, which the first release stored in its place."""

_MAX_BYTES = 256 << 20
_UNPACKED_AT_ONCE = 2048  # records, to keep the peak of memory low
_MAX_BRIEF = 512  # hosts that were seen only briefly, and may be spoofed
# The names and types are the format.
_TIMES = np.dtype(
    [
        *((name, "<f8") for name in ("last_seen", "watched_from", "learned_at", "last_call")),
        ("longest_pause", "<f8", (1,)),
        *((name, "?") for name in ("is_silent", "confirmed")),
    ]
)
_BEHAVIOUR = np.dtype(
    [
        *((name, "<i4") for name in ("source", "target")),
        *((name, "u1") for name in ("standing", "kind", "direction", "naming", "novelty")),
        *((name, "?") for name in ("reported", "convicted")),
        *((name, "<f8") for name in ("created", "first_seen", "last_start", "last_end")),
        ("windows", "<f4", (3, 4)),
        ("peaks", "<f4", (3, 3)),
        ("largest", "<f4", (3,)),
        ("sizes", "<u2", (16,)),
        ("totals", "<f4", (8,)),
        ("failing", "<f4", (2,)),
    ]
)


class _StoredDevice(Struct, omit_defaults=True):
    key: str
    first_seen: float
    addresses: list[str]
    behaviours: list[Behaviour]
    mac: str = ""
    id: str = ""
    general_purpose: bool = False
    type: str = ""
    networks: dict[str, str] = {}
    clients: list[tuple[tuple[str, int], list[str]]] = []
    looked_up: list[str] = []
    domains: list[int] = []
    description: Description | None = None
    heard_at: float = 0.0
    announced: str = ""


class _Contents(Struct):
    clock: float
    period_s: float
    site_learned_at: float
    home_networks: list[str]
    routers: list[str]
    findings: dict[str, str]
    unreported_findings: list[str]
    devices: list[_StoredDevice]
    times: bytes
    behaviours: bytes
    unaddressed: dict[str, LeaseRequest] = {}
    dismissed: dict[str, tuple[str, list[Behaviour]]] = {}


class _StoredBaseline(Struct):
    version: int
    compressed: bytes


def encode_baseline(baseline: Baseline) -> bytes:
    catalogue = baseline.catalogue
    times, standings = catalogue.devices.times.rows, catalogue.table.rows["standing"].tolist()
    devices = [*baseline.devices(), *islice(catalogue.devices.brief(), _MAX_BRIEF)]
    stored, slots = [], list[int]()
    for device in devices:
        profile = catalogue.profiles[device]
        kept = {b: n for b, n in profile.slots.items() if standings[n] != Standing.UNJUDGED}
        slots += kept.values()
        stored.append(
            _StoredDevice(
                *(device.key, device.first_seen, device.addresses, list(kept)),
                *(device.mac, device.id, device.general_purpose, device.type),
                *(profile.networks, list(profile.clients.items()), profile.looked_up),
                domains=profile.domains if catalogue.is_learning(device, baseline.clock) else [],
                description=device.description,
                heard_at=device.heard_at,
                announced=device.announced,
            )
        )
    contents = _Contents(
        clock=baseline.clock,
        period_s=catalogue.period_s,
        site_learned_at=times["learned_at"].item(catalogue.nobody.slot),
        home_networks=catalogue.home.networks,
        routers=list(catalogue.devices.routers),
        findings=baseline.findings,
        unreported_findings=sorted(baseline.unreported_findings),
        dismissed=baseline.dismissed,
        devices=stored,
        times=_pack(times.take([device.slot for device in devices]), _TIMES),
        behaviours=_pack(catalogue.table.rows.take(slots), _BEHAVIOUR),
        unaddressed=dict(islice(catalogue.devices.unaddressed(), _MAX_BRIEF)),
    )
    return msgpack.encode(_StoredBaseline(FORMAT_VERSION, zlib.compress(msgpack.encode(contents))))


def decode_baseline(data: bytes) -> Baseline:
    """Raises `InputError` if the data is damaged, or from a newer fedward."""
    try:
        what = "the stored baseline"
        outer = decode_versioned(msgpack.decode, data, _StoredBaseline, what, FORMAT_VERSION)
        # In one expression, so that the decompressed bytes are freed before the tables are made.
        contents = msgpack.decode(
            zlib.decompressobj().decompress(outer.compressed, _MAX_BYTES), type=_Contents
        )
        return _restore(contents)
    except (msgspec.DecodeError, zlib.error, ValueError, KeyError, RecursionError) as error:
        raise InputError(f"the stored baseline is damaged: {error}") from None


def _restore(contents: _Contents) -> Baseline:
    baseline = Baseline(home_networks=contents.home_networks, period_s=contents.period_s)
    baseline.clock, baseline.findings = contents.clock, contents.findings
    baseline.unreported_findings = set(contents.unreported_findings)
    baseline.dismissed = contents.dismissed
    catalogue = baseline.catalogue
    table = catalogue.devices
    table.routers, table.lease_requests = dict.fromkeys(contents.routers), contents.unaddressed
    table.times.rows["learned_at"][catalogue.nobody.slot] = contents.site_learned_at

    table.times.reserve(len(contents.devices))
    catalogue.table.reserve(len(contents.behaviours) // _BEHAVIOUR.itemsize * 9 // 8)
    devices: list[KnownDevice] = []
    slots, owners, pools = [], [], []
    shared: dict[Behaviour, Behaviour] = {}  # devices of one model do the same things
    pool_of = lru_cache(4096)(attrgetter("pool"))
    for each in contents.devices:
        each.behaviours = [shared.setdefault(b, b) for b in each.behaviours]
        device = KnownDevice(table.times.take(), each.key, each.first_seen, each.addresses)
        device.description, device.mac = each.description, each.mac
        device.heard_at, device.announced = each.heard_at, each.announced
        table.by_slot[device.slot] = table.by_key[device.key] = device
        table.by_address |= dict.fromkeys(each.addresses, device)
        table.name(device, each.mac, each.id)
        device.general_purpose, device.type = each.general_purpose, each.type
        devices.append(device)
        profile = Profile({}, each.networks, dict(each.clients), each.domains, each.looked_up)
        catalogue.profiles[device] = profile
        slots += catalogue.add_many(device, each.behaviours)
        owners += [device.slot] * len(each.behaviours)
        pools += [profile.slots.get(pool_of(b), 0) if b.peer else 0 for b in each.behaviours]

    _unpack(contents.times, _TIMES, table.times.rows, [device.slot for device in devices])
    rows = catalogue.table.rows
    _unpack(contents.behaviours, _BEHAVIOUR, rows, slots)
    rows["device"][slots], rows["pool"][slots] = owners, pools
    # Devices have other slots than they had before.
    is_own = rows["source"] >= SHARED_COUNTERS
    rows["source"][is_own] = SHARED_COUNTERS + rows["device"][is_own]
    rows["source"].clip(0, out=rows["source"])
    rows["target"] %= SHARED_COUNTERS
    return baseline


def _pack(rows: NDArray[np.void], stored: np.dtype[np.void]) -> bytes:
    """Byte by byte across all records, which compresses far better than record by record."""
    records = rows[list(stored.names or ())].astype(stored)
    return records.view(np.uint8).reshape(-1, stored.itemsize).T.tobytes()


def _unpack(
    packed: bytes, stored: np.dtype[np.void], rows: NDArray[np.void], slots: list[int]
) -> None:
    columns = np.frombuffer(packed, np.uint8).reshape(stored.itemsize, len(slots))
    for start in range(0, len(slots), _UNPACKED_AT_ONCE):
        part = slice(start, start + _UNPACKED_AT_ONCE)
        records, places = np.frombuffer(columns[:, part].T.tobytes(), stored), np.array(slots[part])
        for name in stored.names or ():
            rows[name][places] = records[name]
