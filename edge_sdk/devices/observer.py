"""Applies what devices announce to the catalogue, in time order with their flows."""

from ipaddress import ip_address, ip_network
from operator import attrgetter

import numpy as np

from edge_sdk.devices.addresses import Scope
from edge_sdk.devices.attribution import SeenIn
from edge_sdk.devices.catalogue import Catalogue
from edge_sdk.devices.description import Description
from edge_sdk.devices.filing import FlowFiler
from edge_sdk.devices.identity import DeviceEvent, KnownDevice
from edge_sdk.devices.running import Floats, Slots
from edge_sdk.flows.announcements import Announcement
from edge_sdk.flows.batches import select
from edge_sdk.flows.layout import Batch

_MAX_WAITING = 16_384
_MAX_NETWORKS = 256
# By IP version: the widest link that is believed, and the link that a lone address implies.
_WIDEST_PREFIX, _USUAL_PREFIX = {4: 16, 6: 48}, {4: 24, 6: 64}
_EVIDENCE = {"arp": SeenIn.NEIGHBOUR, "nd": SeenIn.NEIGHBOUR, "dhcp": SeenIn.LEASE}


class Observer:
    """Holds announcements until the flows of their time come.

    Attributes:
        adds_networks: Whether on-link networks join the home networks.
    """

    def __init__(self, catalogue: Catalogue, filer: FlowFiler) -> None:
        self.adds_networks = True
        self._catalogue, self._filer = catalogue, filer
        self._waiting: list[Announcement] = []

    @property
    def is_behind(self) -> bool:
        """Whether announcements, or their events, are waiting for flows."""
        return bool(self._waiting or self._catalogue.devices.events)

    def add(self, announcement: Announcement, clock: float) -> None:
        self._waiting.append(announcement)
        if len(self._waiting) >= _MAX_WAITING:
            self.catch_up(clock, keep=_MAX_WAITING // 2)

    def catch_up(self, clock: float, keep: int = 0) -> None:
        """Apply all but the latest `keep`, without waiting for flows. Call it between batches."""
        if self._waiting:
            self._waiting.sort(key=attrgetter("ts"))
            for announcement in self._take(len(self._waiting) - keep):
                self._apply(announcement, clock)
            self._catalogue.make_room()

    def file(self, batch: Batch, clock: Floats) -> Slots:
        """As `FlowFiler.file`, with each announcement applied before the flows that follow it."""
        catalogue, done, parts = self._catalogue, 0, []
        catalogue.make_room()
        catalogue.attribution.note_batch(batch)
        if self._waiting and len(clock):
            reached = np.maximum.accumulate(batch["ts"])
            self._waiting.sort(key=attrgetter("ts"))
            rows = reached.searchsorted([each.ts for each in self._waiting])
            rows = rows[rows < len(clock)]
            for announcement, row in zip(self._take(len(rows)), rows.tolist(), strict=True):
                # Most only repeat what is known, and filing in many parts is slow.
                if row > done and not self._is_repeat(announcement):
                    parts.append(self._filer.file(select(batch, slice(done, row)), clock[done:row]))
                    done = row
                self._apply(announcement, clock.item(row))
        rest = select(batch, slice(done, None)) if done else batch
        slots = self._filer.file(rest, clock[done:])
        catalogue.attribution.note_batch(None)
        return np.concatenate([*parts, slots]) if parts else slots

    def _take(self, count: int) -> list[Announcement]:
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        return taken

    def _is_repeat(self, said: Announcement) -> bool:
        holder = self._catalogue.devices.by_address.get(said.address)
        if not holder or said.network or said.mac not in ("", holder.mac):
            return False
        return said.address == holder.announced or ":" in said.address

    def _apply(self, said: Announcement, clock: float) -> None:
        catalogue, table = self._catalogue, self._catalogue.devices
        evidence = _EVIDENCE.get(said.source, SeenIn.FLOW)
        if evidence is not SeenIn.FLOW:
            self._add_network(said)
        if said.source == "nd" and said.network:
            table.mark_router(said.mac)
        if said.address and catalogue.home.scope(said.address) is Scope.LOCAL:
            device = catalogue.identify(said.address, said.mac, "", said.ts, clock, evidence)
            seen = table.times.rows["last_seen"]
            seen[device.slot] = max(seen[device.slot], said.ts)
            catalogue.confirm(device, said.ts, clock)
            # What a claimant of its address says is not the device's word.
            if said.mac in ("", device.mac) or said.mac in table.routers:
                self._describe(device, said)
        elif said.source == "dhcp" and said.mac and not said.address:
            request = table.note_lease_request(said.mac, said.ts)
            if known := table.by_hardware.get(said.mac):
                self._describe(known, said)
            else:
                request.description = (request.description or Description()).after(said, said.mac)

    def _describe(self, device: KnownDevice, said: Announcement) -> None:
        before = device.description or Description()
        description = before.after(said, device.mac)
        if description != before:
            device.description = description
            self._catalogue.devices.refresh(device)

    def _add_network(self, said: Announcement) -> None:
        home, table = self._catalogue.home, self._catalogue.devices
        if not self.adds_networks or len(home.networks) >= _MAX_NETWORKS:
            return
        if said.network:
            network = ip_network(said.network, strict=False)
            if network.prefixlen < _WIDEST_PREFIX[network.version]:
                return
        elif said.address and home.scope(said.address) is Scope.INTERNET:
            prefix = _USUAL_PREFIX[ip_address(said.address).version]
            network = ip_network((said.address, prefix), strict=False)
        else:
            return
        if home.scope(str(network[-1])) is Scope.INTERNET and home.add(str(network)):
            table.moves += 1
            table.events.append(DeviceEvent("network", said.ts, None, str(network)))
