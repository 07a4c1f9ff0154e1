"""Checks each flow against a site's blocklists, forbidden flows, MUD profiles and maintenance."""

from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices import services
from edge_sdk.devices.addresses import Scope, network_of
from edge_sdk.devices.baseline import Assessment, Baseline
from edge_sdk.devices.behaviours import peer_name
from edge_sdk.devices.filing import CLAIMS
from edge_sdk.devices.identity import DeviceEvent, KnownDevice
from edge_sdk.flows.batches import text_column
from edge_sdk.flows.layout import Batch
from edge_sdk.incidents.devices import Texts
from edge_sdk.incidents.events import SEVERITIES
from edge_sdk.incidents.mud import Opening
from edge_sdk.incidents.selectors import End
from edge_sdk.incidents.site import LoadedSite

_REMEMBERED_KEYS = 32_768
_UPKEEP = services.SERVICE_KINDS.index("upkeep")
_KEY_COLUMNS = ("src_ip", "dst_ip", "proto", "dst_port", "src_mac", "device")
_NAME_COLUMNS = ("dst_name", "named_by", "query")


class RuleResults(NamedTuple):
    """One batch against the rules.

    Attributes:
        broken: For each flow, its index into `LoadedSite.violations`, or -1.
        maintenance: For each flow, the reason of the window that excuses it, or "".
    """

    broken: NDArray[np.intp]
    maintenance: Texts


class RuleCheck:
    """Checks a stream against a site's rules, once for each combination of ends and service.

    Call it on the baseline's thread, after the baseline has assessed the batch.
    """

    def __init__(self, site: LoadedSite, baseline: Baseline) -> None:
        self.site, self.baseline = site, baseline
        edges = {edge for it in site.profiled.values() for edge in it.profile.source_port_edges}
        self._source_ports = np.array(sorted({0, *edges}))
        self._known: dict[tuple[Any, ...], int] = {}
        # Each result: the index of the violation, then the indexes of the windows that apply.
        self._results: dict[tuple[int, ...], int] = {}
        self._has_look_ups = any(each.looked_up for each in baseline.catalogue.profiles.values())
        self._revision = (0, 0, False)

    def check(self, batch: Batch, assessment: Assessment) -> RuleResults | None:
        """None if the site has no rules."""
        site, table, count = self.site, self.baseline.catalogue.devices, len(batch["ts"])
        if not (site.violations or site.windows or site.fleet_allow):
            return None
        self._has_look_ups = self._has_look_ups or "query" in batch or _names_by_dns(batch)
        revision = table.moves, table.revision, self._has_look_ups
        if revision != self._revision or len(self._known) > _REMEMBERED_KEYS:
            self._revision, self._known = revision, {}
        # The lowest port that the profiles treat alike stands for the source port.
        src_ports = self._source_ports[
            self._source_ports.searchsorted(batch["src_port"], "right") - 1
        ]
        columns = [
            batch[n].tolist() if n in batch else repeat("") for n in _KEY_COLUMNS + _NAME_COLUMNS
        ]
        columns += [src_ports.tolist(), (assessment.measured.rows["kind"] == _UPKEEP).tolist()]
        keys = list(zip(*columns))  # noqa: B905
        found = np.fromiter(map(self._known.get, keys, repeat(-1)), np.intp, count)
        for row in (found < 0).nonzero()[0].tolist():
            found[row] = self._result(keys[row], batch["ts"].item(row))

        broken = np.array([result[0] for result in self._results], np.intp)[found]
        maintenance = text_column("", count)
        for number, (window, *_) in enumerate(site.windows):
            applies = np.array([number in result[1:] for result in self._results], bool)[found]
            applies &= batch["ts"] >= window.start.timestamp()
            maintenance[applies & (batch["ts"] < window.end.timestamp())] = window.reason
        return RuleResults(broken, maintenance)

    def is_in_maintenance(self, event: DeviceEvent) -> bool:
        device = event.device
        return any(
            window.start.timestamp() <= event.ts < window.end.timestamp()
            and holds(self._end(device.address, device))
            for window, holds, _ in self.site.windows
            if device and device.addresses
        )

    def _result(self, key: tuple[Any, ...], ts: float) -> int:
        if (known := self._known.get(key)) is not None:
            return known
        src_ip, dst_ip, proto, dst_port, mac, id_, name, named_by, query, src_port, upkeep = key
        table = self.baseline.catalogue.devices
        sender = table.sender(src_ip, mac, id_, ts)
        receiver = table.holder(dst_ip, ts)
        # Only a look-up names the source of an inbound flow, such as a server's call back.
        src = self._named(self._end(src_ip, sender), receiver, "", "")
        dst = self._named(self._end(dst_ip, receiver), sender, name, named_by)
        violations, broken = self.site.violations, self._listed(src, dst, query)
        is_listed, is_own = bool(broken), any(violations[n].is_own for n in broken)
        # Every network stack sends upkeep, but has no need to send it to the Internet.
        if not is_own and (not upkeep or (dst.scope is Scope.INTERNET and proto != "icmp")):
            broken += self._forbidden(src, dst, proto, dst_port)
            broken += self._against_profiles(src, dst, proto, src_port, dst_port)
        # The fleet can neither hide one of the site's own rules behind another, nor excuse it.
        own = [n for n in broken if violations[n].is_own]
        worst = max(
            own or broken, key=lambda n: SEVERITIES.index(violations[n].severity), default=-1
        )
        windows = (
            number
            for number, window in enumerate(() if is_listed else self.site.windows)
            if (window.is_own or not own) and (window.holds(src) or window.holds(dst))
        )
        result = self._results.setdefault((worst, *windows), len(self._results))
        if not (table.is_late(src_ip, ts) or table.is_late(dst_ip, ts)):
            self._known[key] = result
        return result

    def _end(self, address: str, device: KnownDevice | None) -> End:
        scope, directory = self.site.home.scope(address), self.site.directory
        if scope is Scope.LOCAL and address.endswith(".255"):
            scope = Scope.GROUP
        types = self.baseline.catalogue.devices.types_of(device) if device else ()
        return End(address, scope, device, directory.labels_of(address, device), types)

    def _named(self, end: End, caller: KnownDevice | None, name: str, named_by: str) -> End:
        """With its name. The sensor may have missed the look-up, if the baseline has seen one."""
        if name and named_by not in CLAIMS:
            return end._replace(name=name, name_is_verified=True)
        catalogue = self.baseline.catalogue
        profile = catalogue.profiles.get(caller) if caller else None
        served = profile.networks.get(network_of(end.address), "") if profile else ""
        if not (caller and profile and served in profile.looked_up):
            return end._replace(name=name)
        # While a device is learned, the baseline takes its word for a network's name.
        is_learning = catalogue.is_learning(caller, self.baseline.clock)
        agrees = peer_name(name) == served and not is_learning
        return end._replace(name=name or served, name_is_verified=agrees or not name)

    def _listed(self, src: End, dst: End, query: str) -> list[int]:
        return [
            number
            for number, listed in self.site.blocklists.items()
            if listed.has_name(dst.name)
            or listed.has_name(query)
            or any(
                listed.has_address(end.address, is_local=end.scope is Scope.LOCAL)
                for end in (src, dst)
                if end.scope is not Scope.GROUP
            )
        ]

    def _forbidden(self, src: End, dst: End, proto: str, port: int) -> list[int]:
        return [
            number
            for number, (rule, from_, to, except_) in self.site.forbidden.items()
            if rule.proto.lower() in ("", proto)
            and (not rule.ports or (port in rule.ports and proto != "icmp"))
            and from_(src)
            and to(dst)
            and not (except_(src) or except_(dst))
        ]

    def _against_profiles(
        self, src: End, dst: End, proto: str, src_port: int, dst_port: int
    ) -> list[int]:
        profiled, broken = self.site.profiled.values(), []
        for number, each in self.site.profiled.items():
            for own, peer in (src, dst), (dst, src):
                said = own.device and own.device.description
                claims_it = said and said.mud_url == each.profile.url
                if not (own.device and (claims_it or each.binds(own))):
                    continue
                opening = Opening(
                    *(peer, proto, src_port, dst_port),
                    from_device=own is src,
                    peer_is_controller=each.controllers(peer),
                    peer_urls=[other.profile.url for other in profiled if other.is_given_to(peer)],
                    has_look_ups=self._has_look_ups,
                )
                if not each.profile.permits(opening):
                    broken.append(number)
        return broken


def _names_by_dns(batch: Batch) -> bool:
    return "named_by" in batch and bool((batch["named_by"] == "dns").any())
