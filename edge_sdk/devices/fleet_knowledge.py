"""Judges a device by what its type does at the fleet's other sites."""

from __future__ import annotations

from collections.abc import Collection
from enum import Enum
from functools import lru_cache, partial
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices import sketch
from edge_sdk.devices.addresses import Scope, provider_of
from edge_sdk.devices.behaviours import Behaviour, Naming, Novelty, Standing
from edge_sdk.devices.identity import DeviceEvent, KnownDevice
from edge_sdk.devices.type_facts import (
    ANY_PEER,
    MOST_LEVELS,
    USES_NAMES,
    action_of,
    fact_of,
    level_of,
    names_a_model,
    peer_of,
    types_of,
)

if TYPE_CHECKING:
    from edge_sdk.devices.catalogue import Catalogue

UNCOMMON = "uncommon"
"""In `Baseline.findings`, in place of a class of attack."""

_RECURRING_CALLS = 8  # what a device seldom does, other sites may not have seen yet


class Prevalence(Enum):
    """A behaviour among the devices of one type."""

    UNKNOWN = 0  # the type is not common, or sites cannot compare this behaviour
    COMMON = 1
    UNCOMMON = 2


class FleetKnowledge:
    """A release's sketch, for one baseline. Set it as `Catalogue.fleet`.

    Attributes:
        is_fresh: The baseline has yet to be reviewed against it.
    """

    def __init__(self, bits: bytes, secret: bytes, own_domains: Collection[str] = ()) -> None:
        self.is_fresh, self._own_domains = True, own_domains
        self._holds = lru_cache(4096)(partial(sketch.holds, bits, secret=secret))
        self._feed_has_names = False
        # By their keys: the devices that have called a server of their type, and those reviewed.
        self._recognised: set[str] = set()
        self._reviewed: set[tuple[str, float]] = set()
        self._overlooked: list[tuple[KnownDevice, int]] = []  # with a behaviour's slot

    def prevalence(
        self, catalogue: Catalogue, device: KnownDevice, behaviour: Behaviour
    ) -> Prevalence:
        if not (type_ := self._type_of(device)):
            return Prevalence.UNKNOWN
        if not (peer := peer_of(behaviour, self._own_domains)):
            return Prevalence.UNKNOWN
        if self._common_action(device, type_, behaviour):
            return Prevalence.COMMON
        if behaviour.inbound and behaviour.scope is Scope.INTERNET:
            return Prevalence.UNCOMMON
        if peer == ANY_PEER:
            return Prevalence.UNKNOWN  # what a device does within its site depends on the site
        if not (names_a_model(type_, device) or device.key in self._recognised):
            return Prevalence.UNKNOWN
        # Names and bare addresses cannot be compared, if only one side's sensor has names.
        has_names = self._feed_has_names or catalogue.profiles[device].looked_up
        if not has_names and not behaviour.is_named and self._holds(fact_of(type_, USES_NAMES)):
            return Prevalence.UNKNOWN
        return Prevalence.UNCOMMON

    def judge_new(self, catalogue: Catalogue, device: KnownDevice, behaviour: Behaviour) -> None:
        """Of a device in its learning period: bound what is common, and learn nothing uncommon."""
        was_recognised, profile = device.key in self._recognised, catalogue.profiles[device]
        rows = catalogue.table.rows
        rows["fleet_levels"][profile.slots[behaviour]] = self._envelope(device, behaviour)
        # What it did before it showed its type could not be judged then.
        is_shown = not was_recognised and device.key in self._recognised
        for each in catalogue.learned(device) if is_shown else [behaviour]:
            if self.prevalence(catalogue, device, each) is Prevalence.UNCOMMON:
                row, profile.repertoire = rows[profile.slots[each]], None
                row["standing"] = Standing.NEW
                row["novelty"] = Novelty.FIRST_INBOUND if each.inbound else Novelty.PEER
                if profile.looked_up and not (each.inbound or each.is_named):
                    row["naming"] = Naming.UNNAMED
                if each != behaviour:
                    self._overlooked.append((device, profile.slots[each]))

    def report_overlooked(self, catalogue: Catalogue, ts: float) -> None:
        """Call it after each batch. What a device did before it showed its type may have ended."""
        overlooked, self._overlooked, rows = self._overlooked, [], catalogue.table.rows
        for device, slot in overlooked:
            if rows["totals"][slot, 1] >= _RECURRING_CALLS and not rows["reported"][slot]:
                rows["reported"][slot] = True
                event = DeviceEvent("finding", ts, device, UNCOMMON, behaviour=slot)
                catalogue.devices.events.append(event)

    def _envelope(self, device: KnownDevice, behaviour: Behaviour) -> NDArray[np.uint8] | int:
        """A behaviour's `fleet_levels`: those that several batches reached, or 0 if unknown."""
        type_ = self._type_of(device)
        if not (type_ and (action := self._common_action(device, type_, behaviour))):
            return 0

        def top(index: int) -> int:
            facts = (fact_of(type_, level_of(action, index, n + 1)) for n in range(MOST_LEVELS))
            return len(list(takewhile(self._holds, facts)))

        return np.array([1 + top(index) for index in range(9)], np.uint8).reshape(3, 3)

    def disputes(self, device: KnownDevice, claimed: Behaviour, network: str) -> bool:
        """Whether the device has named a server of its type, where the fleet never found one."""
        type_ = self._type_of(device) if self._feed_has_names else ""
        if not (type_ and self._common_action(device, type_, claimed)):
            return False
        return not self._holds(fact_of(type_, action_of(claimed, provider_of(network))))

    def review(self, catalogue: Catalogue, clock: float) -> list[KnownDevice]:
        """Make findings of what learned devices keep doing, and their type does not elsewhere."""
        self.is_fresh, found = False, []
        self._feed_has_names = any(each.looked_up for each in catalogue.profiles.values())
        learned_at = catalogue.devices.times.rows["learned_at"]
        for device in catalogue.devices.by_slot.values():
            period = device.key, learned_at.item(device.slot)
            if period in self._reviewed or not self._type_of(device):
                continue
            is_learning = catalogue.is_learning(device, clock)
            slots = self._uncommon(catalogue, device)  # which also recognises it
            if not is_learning:
                self._reviewed.add(period)
            if slots and not is_learning:
                # `reported` stays set, so a finding that an analyst accepts is not made again.
                catalogue.table.rows["standing"][slots] = Standing.FINDING
                catalogue.table.rows["reported"][slots] = True
                catalogue.profiles[device].repertoire = None
                found.append(device)
        return found

    def _uncommon(self, catalogue: Catalogue, device: KnownDevice) -> list[int]:
        slots, rows = catalogue.profiles[device].slots, catalogue.table.rows
        learned = catalogue.learned(device)
        common = [b for b in learned if self.prevalence(catalogue, device, b) is Prevalence.COMMON]
        uncommon = [
            slots[each]
            for each in learned
            if rows["totals"][slots[each], 1] >= _RECURRING_CALLS
            and not rows["reported"][slots[each]]
            and self.prevalence(catalogue, device, each) is Prevalence.UNCOMMON
        ]
        # A device that mostly does other things is another product with the same description.
        return uncommon if len(uncommon) <= max(len(common), 1) else []

    def _type_of(self, device: KnownDevice) -> str:
        return next((each for each in types_of(device) if self._holds(fact_of(each))), "")

    def _common_action(self, device: KnownDevice, type_: str, behaviour: Behaviour) -> str:
        if not (peer := peer_of(behaviour, self._own_domains)):
            return ""
        if self._holds(fact_of(type_, action := action_of(behaviour, peer))):
            if peer != ANY_PEER:
                self._recognised.add(device.key)
            return action
        roaming = action_of(behaviour, ANY_PEER)
        return roaming if not behaviour.is_named and self._holds(fact_of(type_, roaming)) else ""
