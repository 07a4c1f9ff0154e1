"""The words by which a site's rules name hosts, and whether an end of a flow is among them."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple

from edge_sdk.devices.addresses import HomeNetworks, Scope
from edge_sdk.devices.identity import KnownDevice
from edge_sdk.errors import InputError
from edge_sdk.incidents.devices import as_network, is_domain, is_mac, matches_domain, spelling

KEYWORDS = ("any", "internet", "local")
_TYPE = re.compile(r"type:\s*(.+)")


class End(NamedTuple):
    """One end of a flow.

    Attributes:
        scope: By the home networks that the operator states, whatever the traffic has added.
        labels: Its MAC, its id, and the names that the settings give it, in lower case.
        types: The operator's type for it, or else all that its own words have given it.
        name: What the other end called it.
        name_is_verified: DNS agrees with `name`, which is more than the other end's word.
    """

    address: str
    scope: Scope
    device: KnownDevice | None = None
    labels: Collection[str] = ()
    types: Sequence[str] = ()
    name: str = ""
    name_is_verified: bool = False


Selector = Callable[[End], bool]


class Selectors:
    """Compiles lists of words.

    Args:
        zones: The members of each zone.
        labels: The names and ids that the settings give to devices.
    """

    def __init__(self, zones: Mapping[str, Sequence[str]], labels: Iterable[str]) -> None:
        self._zones = {name.lower(): members for name, members in zones.items()}
        self._labels = {label.lower() for label in labels}

    def restricting(self, words: Iterable[str]) -> Selector:
        """For the hosts that a rule binds. What a device says can bring it under the rule."""
        return self._any_of(words, on_its_word=True, within=())

    def excusing(self, words: Iterable[str]) -> Selector:
        """For the hosts that a rule spares. What a device says counts for nothing."""
        return self._any_of(words, on_its_word=False, within=())

    def knows(self, word: str) -> bool:
        """Whether this word, in lower case, names any hosts here."""
        is_own = word in self._zones or word in self._labels or word in KEYWORDS
        return bool(
            is_own or as_network(word) or is_mac(word) or _TYPE.fullmatch(word) or is_domain(word)
        )

    def _any_of(
        self, words: Iterable[str], *, on_its_word: bool, within: tuple[str, ...]
    ) -> Selector:
        parts: list[Selector] = []
        labels, networks = set(), []
        for given in words:
            word = given.strip().lower()
            if word in within:
                raise InputError(f"the zone {given!r} is a member of itself")
            if word in self._zones:
                members, within_this = self._zones[word], (*within, word)
                parts.append(self._any_of(members, on_its_word=on_its_word, within=within_this))
            elif as_network(word):
                networks.append(word)
            elif word in self._labels or is_mac(word):
                labels.add(spelling(word))
            else:
                parts.append(self._one(word, on_its_word=on_its_word))
        if labels:
            parts.append(lambda end: not labels.isdisjoint(end.labels))
        if networks:
            ranges = HomeNetworks(networks)
            parts.append(lambda end: end.address in ranges)
        return parts[0] if len(parts) == 1 else lambda end: any(part(end) for part in parts)

    def _one(self, word: str, *, on_its_word: bool) -> Selector:
        if word == "any":
            return lambda end: True
        if word in KEYWORDS:
            scope = Scope.LOCAL if word == "local" else Scope.INTERNET
            return lambda end: end.scope is scope
        if typed := _TYPE.fullmatch(word):
            pattern = typed[1].replace("[", "[[]")

            def is_of_type(end: End) -> bool:
                counts = on_its_word or bool(end.device and end.device.stated.type)
                return counts and any(fnmatchcase(each.lower(), pattern) for each in end.types)

            return is_of_type
        if is_domain(word):
            return lambda end: (
                (on_its_word or end.name_is_verified) and matches_domain(end.name, word)
            )
        close = get_close_matches(word, [*KEYWORDS, *self._zones, *self._labels], 1)
        advice = f"did you mean {close[0]!r}?" if close else f'for a type, write "type:{word}"'
        raise InputError(f"{word!r} is no zone, device, address, network, MAC or name: {advice}")
