"""A site's rules, with their files read and their words compiled."""

from collections.abc import Mapping
from copy import copy
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import astuple

from edge_sdk.devices.addresses import PRIVATE_NETWORKS, HomeNetworks
from edge_sdk.devices.baseline import Baseline
from edge_sdk.errors import InputError
from edge_sdk.incidents.assets import read_assets
from edge_sdk.incidents.blocklist import Blocklist
from edge_sdk.incidents.devices import Device, Directory
from edge_sdk.incidents.mud import MudProfile
from edge_sdk.incidents.rules import Rule
from edge_sdk.incidents.selectors import Selector, Selectors
from edge_sdk.incidents.site_rules import Forbid, Maintenance, RuleSeverity, SiteRules, words
from edge_sdk.storage import read_text
from edge_sdk.text import printable

if TYPE_CHECKING:
    from edge_sdk.incidents.fleet_rules import FleetRules

_LINK_LOCAL = ("169.254.0.0/16", "fe80::/10", "127.0.0.0/8", "::1/128")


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
