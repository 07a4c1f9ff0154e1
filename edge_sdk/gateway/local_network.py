"""Keeps the site's rules and DHCP leases, and the gateway's own traffic's rules, up to date."""

import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from edge_sdk.errors import InputError
from edge_sdk.gateway.status import SettingsOutcome
from edge_sdk.incidents.devices import read_leases
from edge_sdk.incidents.fleet_rules import KEYS, choose_rules, unpack_rules
from edge_sdk.incidents.rules import Rule
from edge_sdk.incidents.site import LoadedSite
from edge_sdk.incidents.site_rules import SiteRules
from edge_sdk.protocol.messages import SETTINGS_ID_DIGITS
from edge_sdk.service.gateway_settings import GatewaySettings
from edge_sdk.service.health import Health
from edge_sdk.service.workers import Worker
from edge_sdk.storage import read_text
from edge_sdk.text import one_line

ALARM = "fleet settings"

_REFRESH_S = 30
_MAX_RULES = 64


class LocalNetwork:
    """The `refresher` thread replaces `site`, `leases` and `own_traffic`. Any may read them.

    Raises:
        InputError: The rules, the asset list or a MUD profile cannot be used.
    """

    def __init__(self, settings: GatewaySettings, health: Health) -> None:
        self._health, self._lock = health, threading.Lock()
        self._accepted = settings.fleet.accept if settings.fleet else ()
        self._published: tuple[str, bytes] | None = None
        self.fleet_settings = SettingsOutcome()
        self.brokers: list[tuple[str, int]] = []
        self.leases: dict[str, str] = {}
        self.own_traffic: tuple[Rule, ...] = ()
        self.refresher = Worker("local-network", self.refresh, health)
        try:
            self.follow(settings)
        except InputError as error:
            # Another program rewrites the blocklists, and its failure must not stop detection.
            self.follow(replace(settings, blocklist=()))
            self._rules: SiteRules = settings
            self._versions = _versions(settings)
            health.raise_alarm("rules", f"no blocklist is in use: {error}")

    def follow(self, settings: GatewaySettings) -> None:
        """Raises `InputError` if the rules cannot be used, and then nothing changes."""
        with self._lock:
            self._load(settings)
        self._leases_file = settings.leases
        self._sinks = [sink.server[1:] for sink in settings.sinks if not sink.file]
        self.refresher.wake()

    def follow_fleet(self, published: tuple[str, bytes] | None) -> None:
        """Take the hash and content of the fleet's settings, or with None, drop them."""
        if published != self._published:
            with self._lock:
                self._published = published
                self._add_fleet_settings()

    def _add_fleet_settings(self) -> None:
        before, parts = self.fleet_settings, (self._published, self._accepted, self._health)
        self.site, outcome = add_fleet_settings(self._own_site, *parts)
        self.fleet_settings = outcome
        if outcome != before:
            summary = "; ".join(outcome.lines()) or "none"
            self._health.notify(ALARM, f"the fleet's settings are now {summary}")

    def _load(self, rules: SiteRules) -> None:
        versions, self._own_site = _versions(rules), LoadedSite(rules)
        self._add_fleet_settings()
        self._rules, self._versions = rules, versions
        if self.site.problems:
            self._health.raise_alarm("rules", "; ".join(self.site.problems))
        else:
            self._health.clear_alarm("rules")

    def _reload_changed_files(self) -> None:
        with self._lock:
            if (versions := _versions(self._rules)) == self._versions:
                return
            try:
                self._load(self._rules)
            except InputError as error:
                self._versions = versions
                self._health.raise_alarm("rules", f"the rules stay as they were: {error}")

    def refresh(self) -> float:
        # Old rules are kept through a DNS outage, when the gateway's retries look most suspicious.
        rules = dict.fromkeys([*_own_traffic(self._sinks + self.brokers), *self.own_traffic])
        self.own_traffic = tuple(rules)[:_MAX_RULES]
        self.load_leases()
        self._reload_changed_files()
        return _REFRESH_S

    def load_leases(self) -> None:
        try:
            path = self._leases_file
            self.leases = read_leases(read_text(path)) if path else {}
            self._health.clear_alarm("leases")
        except InputError as error:
            self._health.raise_alarm("leases", f"devices are not known by their leases: {error}")


def add_fleet_settings(
    own: LoadedSite, published: tuple[str, bytes] | None, accepted: tuple[str, ...], health: Health
) -> tuple[LoadedSite, SettingsOutcome]:
    """The site with what it takes of them. Whatever they hold, its own rules stay in force."""
    if not published:
        health.clear_alarm(ALARM)
        return own, SettingsOutcome()
    id_, content = published[0][:SETTINGS_ID_DIGITS], published[1]
    try:
        taken, declined = choose_rules(unpack_rules(content), own.rules, own.selectors, accepted)
        site = own.with_fleet(taken)
    except Exception as error:  # a stolen coordinator must not stop a gateway, or its next start
        cause = one_line(str(error) if isinstance(error, InputError) else repr(error))
        health.raise_alarm(ALARM, f"the fleet's settings {id_} cannot be used: {cause}")
        return own, SettingsOutcome(id_, {}, dict.fromkeys(KEYS, "all (they cannot be used)"))
    health.clear_alarm(ALARM)
    causes = {
        key: ", ".join(f"{count:,} ({cause})" for cause, count in counts.most_common(3))
        for key, counts in declined.items()
    }
    return site, SettingsOutcome(id_, taken.counts, causes)


def _versions(rules: SiteRules) -> list[tuple[Path, int, int, int]]:
    versions = []
    for path in rules.files:
        with suppress(OSError):
            status = path.stat()
            versions.append((path, status.st_ino, status.st_size, status.st_mtime_ns))
    return versions


def _own_traffic(servers: Iterable[tuple[str, int]]) -> Iterator[Rule]:
    """Rules for this host's connections to these servers, and for no other host's.

    Looking up a name may take seconds. A server that cannot be found or reached gives no rule.
    """
    for host, port in servers:
        with suppress(OSError, UnicodeError):
            for family, kind, _, _, server in socket.getaddrinfo(host, port, 0, socket.SOCK_DGRAM):
                # Connecting a datagram socket sends nothing, but picks the source address.
                with suppress(OSError), socket.socket(family, kind) as probe:
                    probe.connect(server)
                    source = probe.getsockname()[0]
                    yield Rule("the gateway's own traffic", source, str(server[0]), port)
