"""Gives gateways their partners, and arranges whole sets of partners into a round's groups.

A batch is a set of three partners, or two sets with four or five members between them. Gateways
check the result against `edge_sdk.protocol.partners`, so their privacy does not rest on this code.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import chain
from statistics import median_high
from typing import Literal, get_args

from coordinator.training.round_result import DEFENDED_FLEET
from edge_sdk.protocol.messages import MAX_GROUP, MIN_BATCH
from edge_sdk.protocol.partners import MAX_OFFSET, MAX_PARTNERS, Partners, may_join
from edge_sdk.protocol.secagg_server import Arrangement

_ENOUGH_BATCHES = 5  # so that most are honest, even after dropouts
_MERGING_TURNS = 4  # a minority may merge most of a defended fleet in one round of so many
_SETS_OF_A_BATCH = {2: (2,), 3: (3,), 4: (2, 2), 5: (2, 3)}
_OFFSETS = {2: (1, -1), 3: (1, 1, -2)}

_Group = list[Partners]
Trains = Literal["always", "on a budget", "never"]


@dataclass(frozen=True)
class Applicant:
    """What a gateway says of itself.

    Attributes:
        partners: Those that it has stored. With none, it accepts any.
        released: Those of them that it need not stay with.
        trains: Partners are alike in this, since one that stays out keeps the others out.
    """

    min_cohort: int = MIN_BATCH
    partners: Partners | None = None
    released: Collection[str] = ()
    trains: Trains = "always"


def arrange(
    applicants: Mapping[str, Applicant],
    recorded: Mapping[str, Partners],
    revoked: Collection[str] = (),
    *,
    group_size: int = MIN_BATCH,
    turn: int = 0,
) -> Arrangement:
    """Form groups from the gateways that are present.

    Args:
        recorded: The partners that the ledger last gave each gateway.
        group_size: Batches share a group up to this size. A batch is never split to meet it.
        turn: Varies who waits, where `min_cohort` leaves no room for all, or too few groups.
    """
    able, waiting = dict(applicants), {}
    # A newcomer that no group can satisfy must not get partners, who would wait with it.
    for name in sorted(able, key=lambda name: -applicants[name].min_cohort):
        if able[name].min_cohort > len(able) and not (able[name].partners or name in recorded):
            waiting[name] = _no_group(able.pop(name).min_cohort)
    matching = _Matching(able, recorded, revoked)
    sets = matching.sets()
    needs = {each: max(able[name].min_cohort for name in each.names) for each in sets}
    is_defended = len({*applicants, *recorded} - {*revoked}) >= DEFENDED_FLEET
    if sets and is_defended and group_size < 2 * MIN_BATCH and turn % _MERGING_TURNS:
        # One gateway could otherwise put the fleet in one sum with it, and spoil every round.
        usual = median_high(able[name].min_cohort for name in names_in(sets))
        most = max(usual, _size(sets) // 3, 2 * MIN_BATCH)
        waiting |= {n: _not_now(needs[it]) for it in sets if needs[it] > most for n in it.names}
        sets = [each for each in sets if needs[each] <= most]
    batches, unplaced = _fill(_by_batch(sets), needs)
    if unplaced and batches:
        rotated, start = _by_batch(sets), turn % len(_by_batch(sets))
        batches, unplaced = _fill(rotated[start:] + rotated[:start], needs)
    waiting |= {name: _no_group(needs[each]) for each in unplaced for name in each.names}
    return Arrangement(_pack(batches, group_size), waiting | matching.waiting)


def names_in(group: Iterable[Partners]) -> list[str]:
    return [name for partners in group for name in partners.names]


class _Matching:
    """Finds the sets of partners that are whole, and makes new ones from the other gateways."""

    def __init__(
        self,
        applicants: Mapping[str, Applicant],
        recorded: Mapping[str, Partners],
        revoked: Collection[str],
    ) -> None:
        # Neighbouring names often share a site, and would hide nothing from each other.
        self._free = {name: applicants[name] for name in sorted(applicants, key=_hashed)}
        self._held = {name: it.partners or recorded.get(name) for name, it in self._free.items()}
        self._recorded, self._revoked = recorded, revoked
        self._trains = {name: it.trains for name, it in applicants.items()}
        if list(self._trains.values()).count("always") < MIN_BATCH:  # they cannot train alone
            self._trains = {n: it if it == "never" else "always" for n, it in self._trains.items()}
        self.waiting: dict[str, str] = {}

    def sets(self) -> list[Partners]:
        # The two differ after a restore, or a round that only some of the partners finished.
        claims = [held for name, held in self._held.items() if held and self._is_credible(name)]
        known = dict.fromkeys([*map(self._recorded.get, self._held), *claims])
        sets = [each for each in known if each and self._take(each)]
        sets += self._regroup()
        for trains in get_args(Trains):
            sets += _new_batches(self._newcomers(trains))
        placed = set(names_in(sets))
        for name in self._free.keys() - placed - self.waiting.keys():
            other = "metered gateway" if self._trains[name] == "on a budget" else "gateway"
            self.waiting[name] = f"it has no partner yet, and waits for one more {other} to join"
        return sets

    def _is_credible(self, name: str) -> bool:
        """A lone claim against the ledger would let one gateway take every newcomer in turn."""
        held = self._held[name]
        is_shared = held and all(self._held.get(each) == held for each in held.names)
        return bool(is_shared) or self._recorded.get(name, held) == held

    def _take(self, partners: Partners) -> bool:
        if agreed := all(self._accepts(name, partners) for name in partners.names):
            for name in partners.names:
                del self._free[name]
        return agreed

    def _accepts(self, name: str, partners: Partners) -> bool:
        if name not in self._free:
            return False
        held, released = self._held[name], self._free[name].released
        if not self._free[name].partners:
            released = held.names if held else ()
        return may_join(name, partners, held, released)

    def _newcomers(self, trains: Trains) -> list[str]:
        new = [name for name in self._free if not self._held[name] and self._trains[name] == trains]
        return sorted(new, key=lambda name: -self._free[name].min_cohort)

    def _survivors(self) -> list[tuple[dict[str, int], str]]:
        """The offsets and batch of each set that has lost a member for good, and is present."""
        found = {}
        for name in self._free:
            if not (held := self._held[name]):
                continue
            staying = {n: offset for n, offset in held.members if not self._has_left(n, name)}
            if absent := [each for each in staying if each not in self._free]:
                self.waiting[name] = f"it is summed only with {', '.join(absent)}, who gave nothing"
                continue
            self.waiting[name] = "it has lost a partner, and waits for a gateway to take the place"
            fits = name in staying and abs(sum(staying.values())) <= MAX_OFFSET
            if fits and self._is_credible(name):
                found[tuple(staying)] = staying, held.batch
        return list(found.values())

    def _has_left(self, partner: str, name: str) -> bool:
        moved_on = partner in self._recorded and name not in self._recorded[partner].names
        return partner in self._revoked or moved_on

    def _regroup(self) -> list[Partners]:
        """Complete each set of survivors with other survivors, or else with a newcomer."""
        survivors, sets = self._survivors(), []
        for offsets, batch in survivors:
            if not offsets.keys() <= self._free.keys():
                continue
            lacking, trains = -sum(offsets.values()), self._trains[min(offsets)]
            options = [other for other, _ in survivors if sum(other.values()) == lacking]
            options += [{name: lacking} for name in self._newcomers(trains)[-1:] if lacking]
            for other in options if lacking else [{}]:
                members = tuple(sorted((offsets | other).items()))
                fits = len(members) <= MAX_PARTNERS and not offsets.keys() & other.keys()
                if fits and self._take(partners := Partners(members, batch)):
                    sets.append(partners)
                    break
        for name in names_in(sets):
            self.waiting.pop(name, None)
        return sets


def _new_batches(names: Sequence[str]) -> list[Partners]:
    """Batches of four, whose pairs can be regrouped, unless that would make too few batches."""
    count = max(len(names) // 4, min(len(names) // MIN_BATCH, _ENOUGH_BATCHES), 1)
    rest, sets = list(names), []
    for number in range(count if len(names) > 1 else 0):
        batch = rest[0]
        for size in _SETS_OF_A_BATCH[(len(names) + number) // count]:
            chosen, rest = rest[:size], rest[size:]
            # Both signs occur, so that the survivors of two sets can cancel.
            offsets = [offset * (-1) ** number for offset in _OFFSETS[size]]
            sets.append(Partners(tuple(sorted(zip(chosen, offsets, strict=True))), batch))
    return sets


def _by_batch(sets: Iterable[Partners]) -> list[_Group]:
    batches: dict[str, _Group] = {}
    for partners in sorted(sets, key=lambda each: (_hashed(each.batch), each.names)):
        batches.setdefault(partners.batch, []).append(partners)
    return list(batches.values())


def _fill(
    batches: list[_Group], needs: Mapping[Partners, int]
) -> tuple[list[_Group], list[Partners]]:
    """Merge batches until each meets its members' `min_cohort`. Also returns the sets left over."""

    def need(group: _Group) -> int:
        return max(needs[each] for each in group)

    full = [each for each in batches if _size(each) >= need(each)]
    short = sorted((each for each in batches if _size(each) < need(each)), key=need, reverse=True)
    unplaced: list[Partners] = []
    while short:
        group, taken = short.pop(0), []
        size, least = _size(group), need(group)
        for other in chain(short, sorted(full, key=_size) if size < least else ()):
            if size >= least:
                break
            if size + _size(other) <= MAX_GROUP:
                taken.append(other)
                size += _size(other)
        if size >= least:
            short = [each for each in short if each not in taken]
            full = [each for each in full if each not in taken] + [[*group, *chain(*taken)]]
            continue
        unplaced += [each for each in group if needs[each] == least]
        if rest := [each for each in group if needs[each] < least]:
            short = sorted([*short, rest], key=need, reverse=True)
    return full, unplaced


def _pack(batches: list[_Group], group_size: int) -> list[_Group]:
    """Even groups of whole batches."""
    if group_size < 2 * MIN_BATCH:
        return batches
    count = -(-sum(map(_size, batches)) // group_size)
    groups: list[_Group] = [[] for _ in range(count)]
    for number, batch in enumerate(sorted(batches, key=_size, reverse=True)):
        group = groups[number % count]
        if group and _size(group) + _size(batch) > group_size:
            groups.append(batch)
        else:
            group += batch
    return [group for group in groups if group]


def _size(group: _Group) -> int:
    return sum(len(partners.members) for partners in group)


def _hashed(name: str) -> bytes:
    return sha256(name.encode()).digest()


def _not_now(min_cohort: int) -> str:
    return f"a group of at least {min_cohort} is made for it in one round of {_MERGING_TURNS}"


def _no_group(min_cohort: int) -> str:
    return f"no group of at least {min_cohort} could be made for it"
