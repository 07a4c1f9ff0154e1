"""Files the flows of a scan or a spoofed flood together, since each has a key of its own.

They differ only in ports and addresses that mean nothing to their device. So `FlowFiler` works out
one of them, and the others' behaviours are copies of that one's. Only IPv4 is filed this way.
"""

import socket
from collections.abc import Callable, Iterable
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices import services
from edge_sdk.devices.addresses import Scope, networks_of
from edge_sdk.devices.behaviours import UPKEEP, Behaviour, Standing
from edge_sdk.devices.catalogue import CONFIRMED_AFTER_S, Catalogue, shared_counter
from edge_sdk.devices.measures import SHARED_COUNTERS
from edge_sdk.devices.running import Slots
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.repeats import HASH_MULTIPLIER, map_texts, without_repeats

SHORTEST_RUN = 64
"""Fewer like flows are filed faster one by one."""

_ANY_PORT, _ANY_INTERNET_HOST, _ANY_UNUSED_ADDRESS = 1 << 16, -1, -256
_FIRST_MULTICAST, _NETWORK = 224 << 24, 0xFFFFFF00
_TIME_PORT = 123
_ODD = np.int64(HASH_MULTIPLIER >> 1 | 1)


def find_runs(flows: Batch, catalogue: Catalogue) -> list[Slots]:
    """The rows of each run of like probes, in the order of their first rows."""
    if len(flows["ts"]) < SHORTEST_RUN:
        return []
    is_named = np.zeros(len(flows["ts"]), bool)
    for name in flows.keys() & {"dst_name", "query"}:
        is_named |= flows[name] != ""
    is_probe = ~(flows["conversed"] | is_named) & (flows["src_packets"] >= flows["dst_packets"])
    if np.count_nonzero(is_probe) < SHORTEST_RUN:
        return []
    src, dst = _numbers(flows["src_ip"]), _numbers(flows["dst_ip"])
    from_internet, to_internet = _on_internet(src, catalogue), _on_internet(dst, catalogue)
    # Whether a flow to the time port asks the time depends on its size.
    is_probe &= (src > 0) & (dst > 0) & ~(to_internet & (flows["dst_port"] == _TIME_PORT))
    src[from_internet] &= _NETWORK
    dst[to_internet] &= _NETWORK
    # A run is filed ahead of the flows among it, so it must leave to them what they show first:
    # a device, a network's name, a call that has replies, or (further down) a behaviour.
    is_used = map_texts(catalogue.devices.was_used, flows["dst_ip"], bool)
    shown = np.append(src[~from_internet], dst[flows["conversed"] | is_named])
    pairs, reversed_pairs = src << 32 | dst, dst << 32 | src
    is_probe &= (is_used | ~np.isin(dst, shown)) & ~np.isin(reversed_pairs, pairs)
    contacts = pairs * _ODD + flows["dst_port"]  # a rare collision only leaves more to the filer
    _, first_rows, contact = np.unique(contacts, return_index=True, return_inverse=True)

    # What means nothing is replaced, so that the flows of one run become equal.
    unused = ~(to_internet | is_used) & (dst < _FIRST_MULTICAST) & (dst % 256 < 255)
    src[from_internet] = dst[to_internet] = _ANY_INTERNET_HOST
    dst[unused] = _ANY_UNUSED_ADDRESS - (dst[unused] >> 24)  # the filer compares the first byte
    ports = (
        np.where(services.have_meaning(flows[name]), flows[name], _ANY_PORT)
        for name in ("src_port", "dst_port")
    )
    texts = flows.keys() & {"proto", "src_mac", "dst_mac", "device"}
    hashes = (map_texts(hash, flows[name], np.int64) for name in sorted(texts))
    _, run = without_repeats(src, dst, *ports, *hashes)
    is_probe &= is_probe[first_rows[contact]] & (run == run[first_rows[contact]])
    long = np.flatnonzero(np.bincount(run[is_probe]) >= SHORTEST_RUN)
    return sorted((np.flatnonzero(is_probe & (run == each)) for each in long), key=np.min)


class Run:
    """Like probes, of which the first has been filed under `slot`."""

    def __init__(self, flows: Batch, slot: int, catalogue: Catalogue) -> None:
        self._flows, self._catalogue, self._first = flows, catalogue, catalogue.behaviours[slot]
        self._device = catalogue.devices.by_slot[catalogue.table.rows["device"].item(slot)]
        self._receiver = catalogue.devices.by_address.get(flows["dst_ip"].item(0))
        self._is_learning = catalogue.is_learning(self._device, flows["clock"].item(0))

    def file(self, file_one: Callable[[int], int]) -> Slots:
        """Each flow's slot, or 0 if it is left to the filer. `file_one` files a given row."""
        flows, catalogue, first = self._flows, self._catalogue, self._first
        ends, began = (flows["src_ip"].item(0), flows["dst_ip"].item(0)), flows["ts"].min()
        if first.peer == UPKEEP or any(catalogue.devices.is_late(end, began) for end in ends):
            return np.zeros(len(flows["ts"]), np.intp)
        peers, held = self._peers(), catalogue.profiles[self._device].slots
        fields = repeat(first.inbound), repeat(first.proto), flows["dst_port"].tolist(), peers
        # As `Behaviour._make`, without a call in Python for each.
        behaviours = list(map(tuple.__new__, repeat(Behaviour), zip(*fields, repeat(first.scope))))
        is_like = self._in_same_period() & ~self._are_familiar(peers)
        unfiled = (row for row in np.flatnonzero(is_like).tolist() if behaviours[row] not in held)
        model = self._model(unfiled, behaviours, file_one)
        slots = np.fromiter(map(held.get, behaviours, repeat(0)), np.intp, len(peers)) * is_like
        if model:
            (new,) = (is_like & (slots == 0)).nonzero()
            first_rows: dict[Behaviour, int] = {}
            same_as = [first_rows.setdefault(behaviours[row], row) for row in new.tolist()]
            rows = np.fromiter(first_rows.values(), np.intp)
            slots[rows] = self._copy(model, list(first_rows), rows)
            slots[new] = slots[same_as]
        return slots

    def _copy(self, model: int, behaviours: list[Behaviour], rows: Slots) -> Slots:
        """Add the behaviours that began in these rows, each like the one in the slot `model`."""
        flows, table = self._flows, self._catalogue.table
        slots = np.array(self._catalogue.add_many(self._device, behaviours), np.intp)
        table.copy(model, slots)
        table.rows["created"][slots] = flows["clock"][rows]
        table.rows["first_seen"][slots] = flows["ts"][rows]
        table.rows["target"][slots] = map_texts(shared_counter, flows["dst_ip"][rows], np.int32)
        if table.rows["source"][model] < SHARED_COUNTERS:
            table.rows["source"][slots] = map_texts(shared_counter, flows["src_ip"][rows], np.int32)
        return slots

    def _peers(self) -> list[str]:
        sources, targets = self._flows["src_ip"].tolist(), self._flows["dst_ip"].tolist()
        if self._device is self._catalogue.nobody:
            return list(map(" ".join, zip(sources, targets, strict=True)))
        if self._first.inbound or self._first.scope is Scope.INTERNET:
            return networks_of(sources if self._first.inbound else targets)
        return [self._receiver.key] * len(targets) if self._receiver else targets

    def _in_same_period(self) -> NDArray[np.bool_]:
        """The flows before which no learning period ends, and no sender is confirmed."""
        flows, device, times = self._flows, self._device, self._catalogue.devices.times.rows
        same = np.ones(len(flows["ts"]), bool)
        for end in filter(None, (device, self._receiver)):
            is_learning = flows["clock"] < times["learned_at"][end.slot]
            same &= is_learning == is_learning[0]
        is_sender = device is not self._catalogue.nobody and not self._first.inbound
        if is_sender and not times["confirmed"][device.slot]:
            same &= flows["ts"] - device.first_seen < CONFIRMED_AFTER_S
        return same

    def _are_familiar(self, peers: list[str]) -> NDArray[np.bool_]:
        """The flows with a port, peer or provider that the device knows, which sets them apart."""
        flows, first, profiles = self._flows, self._first, self._catalogue.profiles
        known, ports = set(profiles[self._device].networks), []
        if not self._is_learning:
            repertoire = self._catalogue.repertoire(self._device)
            known.update(repertoire.peers)
            ports = [port for _, _, port in repertoire.services]
        familiar = np.isin(flows["dst_port"], ports)
        familiar &= (flows["dst_port"] != first.port).any()  # a port that all have sets none apart
        if first.scope is Scope.INTERNET:
            networks = np.array([each.partition("/")[0] for each in known if "/" in each], object)
            far = flows["src_ip" if first.inbound else "dst_ip"]
            familiar |= np.isin(_numbers(far) >> 16, _numbers(networks) >> 16)
        elif not self._receiver:
            familiar |= np.fromiter(map(known.__contains__, peers), bool, len(peers))
        if self._receiver:  # these may be late replies to its own calls
            called = [each.port for each in profiles[self._receiver].slots if not each.inbound]
            familiar |= np.isin(flows["src_port"], called)
        return familiar

    def _model(
        self, rows: Iterable[int], behaviours: list[Behaviour], file_one: Callable[[int], int]
    ) -> int:
        """File a new flow or a few, and return a slot for the others to copy, or else 0."""
        catalogue, receiver = self._catalogue, self._receiver
        # A host that is being learned takes note of the first services that are asked of it.
        offered = catalogue.profiles[receiver].clients if receiver else {}
        for row in rows:
            noted, slot = len(offered), file_one(row)
            if catalogue.behaviours[slot] != behaviours[row]:
                break
            if noted == len(offered):
                is_judged = catalogue.table.rows["standing"][slot] != Standing.UNJUDGED
                # Each behaviour that is learned is compared with what its type does in the fleet.
                return 0 if catalogue.fleet and self._is_learning and is_judged else slot
        return 0


def _numbers(addresses: NDArray[np.object_]) -> NDArray[np.int64]:
    """Each IPv4 address as a number, and 0 for one of IPv6."""
    kept, places = without_repeats(addresses)
    texts = addresses[kept].tolist()
    if ":" in "".join(texts):
        texts = ["0.0.0.0" if ":" in each else each for each in texts]
    return np.frombuffer(b"".join(map(socket.inet_aton, texts)), ">u4").astype(np.int64)[places]


def _on_internet(numbers: NDArray[np.int64], catalogue: Catalogue) -> NDArray[np.bool_]:
    outside = numbers < _FIRST_MULTICAST
    for low, high in catalogue.home.ipv4_ranges():
        outside &= (numbers < low) | (numbers > high)
    return outside
