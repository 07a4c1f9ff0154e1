"""A site's rules with their files read, and the check of each flow against them."""

from collections.abc import Mapping
from copy import copy
from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from edge_sdk.devices import services
from edge_sdk.devices.addresses import PRIVATE_NETWORKS, HomeNetworks, Scope, network_of
from edge_sdk.devices.baseline import Assessment, Baseline
from edge_sdk.devices.behaviours import peer_name
from edge_sdk.devices.filing import CLAIMS
from edge_sdk.devices.identity import DeviceEvent, KnownDevice
from edge_sdk.errors import InputError
from edge_sdk.flows.batches import text_column
from edge_sdk.flows.layout import Batch
from edge_sdk.incidents.assets import read_assets
from edge_sdk.incidents.blocklist import Blocklist
from edge_sdk.incidents.devices import Device, Directory, Texts
from edge_sdk.incidents.events import SEVERITIES
from edge_sdk.incidents.mud import MudProfile, Opening
from edge_sdk.incidents.rules import Rule
from edge_sdk.incidents.selectors import End, Selector, Selectors
from edge_sdk.incidents.site_rules import Forbid, Maintenance, RuleSeverity, SiteRules, words
from edge_sdk.storage import read_text
from edge_sdk.text import printable

if TYPE_CHECKING:
    from edge_sdk.incidents.fleet_rules import FleetRules

_LINK_LOCAL = ("169.254.0.0/16", "fe80::/10", "127.0.0.0/8", "::1/128")
_REMEMBERED_KEYS = 32_768
_UPKEEP = services.SERVICE_KINDS.index("upkeep")
_KEY_COLUMNS = ("src_ip", "dst_ip", "proto", "dst_port", "src_mac", "device")
_NAME_COLUMNS = ("dst_name", "named_by", "query")


class Violation(NamedTuple):
    """A rule that a flow breaks.

    Attributes:
        rule: For people, as in `the rule "pumps never talk to the Internet"`.
        is_listed: It is contact with a bad address or name, which maintenance does not excuse.
        is_own: The site states the rule, and not its fleet.
    """

    rule: str
    severity: RuleSeverity
    is_listed: bool = False
    is_own: bool = True


class RuleResults(NamedTuple):
    """One batch against the rules.

    Attributes:
        broken: For each flow, its index into `LoadedSite.violations`, or -1.
        maintenance: For each flow, the reason of the window that excuses it, or "".
    """

    broken: NDArray[np.intp]
    maintenance: Texts


class _Window(NamedTuple):
    period: Maintenance
    holds: Selector
    is_own: bool = True


class _Forbidden(NamedTuple):
    rule: Forbid
    from_: Selector
    to: Selector
    except_: Selector


class _Profiled(NamedTuple):
    profile: MudProfile
    binds: Selector
    is_given_to: Selector
    controllers: Selector


class LoadedSite:
    """It never changes, so any thread may make one and hand it to the detection thread.

    Attributes:
        directory: The devices of the settings and of the asset list.
        violations: One for each blocklist, each forbidden kind of flow, and each profile. Its
            index is their key in `blocklists`, `forbidden` and `profiled`.
        selectors: Reads words by the site's own zones and devices.
        fleet_allow: The allow-list of the fleet, where the site accepts it.
        problems: What was left out of the files, in a sentence each.

    Raises:
        InputError: A file cannot be used, or a rule names an unknown zone or device.
    """

    def __init__(self, rules: SiteRules) -> None:
        self.rules, self.problems = rules, list[str]()
        assets: list[Device] = []
        if rules.assets:
            assets, self.problems = read_assets(read_text(rules.assets), str(rules.assets))
        self.directory = Directory(rules.device, assets)
        self.fleet_allow: tuple[Rule, ...] = ()
        self._set_home(words(rules.home_networks))
        self.violations: list[Violation] = []
        self.blocklists: dict[int, Blocklist] = {}
        for each in rules.blocklist:
            blocklist = Blocklist.parse(read_text(each.file), str(each.file))
            name = f'the blocklist "{each.reason or each.file.name}"'
            self.blocklists[self._add(name, each.severity, is_listed=True)] = blocklist
            self.problems += blocklist.problems
        profiles = [MudProfile(read_text(each.file), str(each.file)) for each in rules.mud]
        try:
            self._compile(profiles)
        except InputError as error:
            raise InputError(f"the site's rules: {error}") from None

    def with_fleet(self, fleet: "FleetRules") -> "LoadedSite":
        """This site, with the rules that it has chosen to take from its fleet."""
        site, rules = copy(self), fleet.rules
        site.violations = [*self.violations]
        site.blocklists, site.forbidden = dict(self.blocklists), dict(self.forbidden)
        for listed in fleet.blocklists:
            name = f'the fleet\'s blocklist "{printable(listed.reason)}"'
            number = site._add(name, listed.severity, is_listed=True, is_own=False)
            site.blocklists[number] = Blocklist(*astuple(listed.packed))
        for rule in rules.forbid:
            name = f'the fleet\'s rule "{printable(rule.reason)}"'
            site.forbidden[site._add(name, rule.severity, is_own=False)] = self._forbid(rule)
        site.windows = self.windows + [
            _Window(each, self.selectors.excusing(words(each.hosts)), is_own=False)
            for each in rules.maintenance
        ]
        site.fleet_allow = rules.allow
        if rules.home_networks:
            site._set_home(words(rules.home_networks))
        if rules.device or rules.home_networks:  # so that `configure` sees a change
            site.directory = copy(self.directory)
            site.directory.fleet = Directory([each.as_device() for each in rules.device])
        return site

    def _add(self, name: str, severity: RuleSeverity, **flags: bool) -> int:
        """Returns the new violation's index."""
        self.violations.append(Violation(name, severity, **flags))
        return len(self.violations) - 1

    def _set_home(self, networks: tuple[str, ...]) -> None:
        stated = [network.strip() for network in networks]
        self.home = HomeNetworks([*stated, *_LINK_LOCAL] if stated else PRIVATE_NETWORKS)
        self._is_home_stated = bool(stated)

    def _forbid(self, rule: Forbid) -> _Forbidden:
        from_, to = (self.selectors.restricting(words(each)) for each in (rule.from_, rule.to))
        return _Forbidden(rule, from_, to, self.selectors.excusing(words(rule.except_)))

    def _compile(self, profiles: list[MudProfile]) -> None:
        rules = self.rules
        zones = {zone.name: words(zone.members) for zone in rules.zone}
        self.selectors = selectors = Selectors(zones, self.directory.labels)
        restricting, excusing = selectors.restricting, selectors.excusing
        restricting(zones)  # so that a mistake in an unused zone is found too
        self.forbidden = {
            self._add(f'the rule "{each.reason}"', each.severity): self._forbid(each)
            for each in rules.forbid
        }
        self.profiled: dict[int, _Profiled] = {}
        for each, profile in zip(rules.mud, profiles, strict=True):
            number = self._add(f'the MUD profile "{each.file.name}"', each.severity)
            hosts, controllers = words(each.hosts), excusing(words(each.controllers))
            self.profiled[number] = _Profiled(
                profile, restricting(hosts), excusing(hosts), controllers
            )
        self.windows = [_Window(each, excusing(words(each.hosts))) for each in rules.maintenance]

    def configure(self, baseline: Baseline, leases: Mapping[str, str]) -> None:
        """Give the baseline the home networks, and all that is known of each device."""
        baseline.catalogue.attribution.use_leases(leases)
        if baseline.catalogue.devices.statements != self.directory.stated:
            stated = self.home.networks if self._is_home_stated else None
            baseline.configure(stated, self.directory.stated)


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
        agrees = peer_name(name) == served and not catalogue.is_learning(
            caller, self.baseline.clock
        )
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
