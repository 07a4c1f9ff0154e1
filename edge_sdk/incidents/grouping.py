"""Groups flagged flows and changes, so that one cause is one incident.

The work is per device and per incident, never per flow. A flow is `suspected` if the detector or
a rule has flagged it; the others are only new for their device.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np

from edge_sdk.devices.behaviours import Standing
from edge_sdk.devices.measures import DAY
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.repeats import map_texts
from edge_sdk.incidents.changes import Change, ChangeMaker, Key, device_key, server_key
from edge_sdk.incidents.devices import among
from edge_sdk.incidents.events import LISTED, IncidentKind
from edge_sdk.incidents.flagged import Rows, split_by
from edge_sdk.incidents.flow_group import QUIET_S, FlowGroup, Mask

MAX_CHANGES = 32
"""An incident describes this many, and only counts the flows of further ones."""

_BURST_S = 10.0
_SPOOFED_FLOWS = 3  # an unknown source with more flows than this is probably real
_PER_CLASS = 4  # past this, a device's further peers of one class share an incident
_OWN_INCIDENTS = 4  # for each known device, whatever the limit on open incidents
# Incidents per day that unknown sources may open: any at all, and floods and fast scans.
_UNKNOWN_A_DAY, _HEAVY_A_DAY = 8, 24


class FlowGroups:
    """The open incidents.

    Attributes:
        spare: Those that count towards the limit: all but each known device's first few.
        joined: The groups that have changed, with their new rows. The caller empties it.
    """

    def __init__(self) -> None:
        self.spare: set[FlowGroup] = set()
        self.joined: defaultdict[FlowGroup, list[Rows]] = defaultdict(list)
        self._open: dict[FlowGroup, None] = {}
        self._by_subject: dict[str, list[FlowGroup]] = {}
        self._by_key: dict[Key, tuple[FlowGroup, float]] = {}
        self._unknown: list[FlowGroup] = []
        self._unknown_opened: deque[float] = deque()
        self._noise: FlowGroup | None = None
        self._next_end = np.inf

    def end_quiet(self, now: float) -> list[FlowGroup]:
        """Remove and return those whose time has run out."""
        if now <= self._next_end and now < np.inf:
            return []
        ended = [group for group in self._open if group.until < now]
        for group in ended:
            self.remove(group)
        self._next_end = min((group.until for group in self._open), default=np.inf)
        return ended

    def remove(self, group: FlowGroup) -> None:
        del self._open[group]
        self.spare.discard(group)
        for subject in group.subjects:
            self._by_subject[subject].remove(group)
            if not self._by_subject[subject]:
                del self._by_subject[subject]
        for key in group.keys:
            if key in self._by_key and self._by_key[key][0] is group:
                del self._by_key[key]
        if group is self._noise:
            self._noise = None
        elif group.unknown_source:
            self._unknown.remove(group)

    def add_event(self, change: Change, clock: float) -> None:
        (subject,) = change.devices
        group = self._find(change, clock) or self._start(change.kind, subject, False, clock)
        group.unknown_source = group.unknown_source and self._confirm(group)
        self._add_change(group, change, clock)
        self.joined.setdefault(group, [])

    def sort(self, flows: Batch, rows: Rows, changes: ChangeMaker) -> None:
        """Give each row to a group. Unsuspected repeats of a closed change are left out."""
        if (retries := flows["retry"][rows]).any():
            rows = np.sort(np.concatenate([rows[~retries], *self._outages(flows, rows[retries])]))
        unknown = flows["unknown_source"][rows]
        for part in split_by(flows["subject"], rows[~unknown]):
            self._sort_device(flows, part, changes)
        if unknown.any():
            self._sort_unknown(flows, rows[unknown], changes)

    def _outages(self, flows: Batch, retries: Rows) -> Iterator[Rows]:
        """Add retries to their server's outage, and yield those of other servers."""
        for part in split_by(flows["other"], retries):
            group, _ = self._by_key.get(server_key(flows["other"].item(part[0])), (None, 0))
            if group and not flows["confirmed"][part].any():
                flows["suspected"][part] = False
                self._add(group, flows, part)
                group.until = max(group.until, group.clock + QUIET_S)
            else:
                yield part

    def _sort_device(self, flows: Batch, rows: Rows, changes: ChangeMaker) -> None:
        suspected = flows["suspected"][rows]
        self._sort_suspected(flows, rows[suspected], changes)
        if not suspected.all():
            self._sort_unsuspected(flows, rows[~suspected], changes)

    def _groups_of(self, flows: Batch, row: int) -> list[FlowGroup]:
        groups = self._by_subject.get(flows["subject"].item(row), [])
        is_unknown = flows["unknown_source"].item(row)
        return [group for group in groups if is_unknown or not group.has_many_sources]

    def _sort_suspected(self, flows: Batch, rows: Rows, changes: ChangeMaker) -> None:
        while len(rows):
            groups = self._groups_of(flows, rows.item(0))
            for group in sorted(groups, key=lambda group: group.takes_class):
                if (matches := group.attack_rows(flows, rows)).any():
                    break
            else:
                group = self._start_attack(flows, rows.item(0), groups, changes)
                matches = rows == rows[0]
            joining, rows = rows[matches], rows[~matches]
            self._add(group, flows, joining)
            if group.class_ != "scan":
                for row in joining[flows["changed"][joining]][: MAX_CHANGES - len(group.changes)]:
                    change = changes.of_flow(flows, row)
                    self._add_change(group, change, flows["clock"].item(row))

    def _start_attack(
        self, flows: Batch, row: int, groups: list[FlowGroup], changes: ChangeMaker
    ) -> FlowGroup:
        """A new group, unless the same change is already open at another device."""
        subject, other, class_, unknown, clock = (
            flows[name].item(row)
            for name in ("subject", "other", "class", "unknown_source", "clock")
        )
        if flows["standing"][row] == Standing.NEW and class_ != "scan":
            group, _ = self._by_key.get(changes.of_flow(flows, row).keys[0], (None, 0))
            if group and (not group.suspected.flows or set(group.suspected["other"]) == {other}):
                self._add_subject(group, subject)
                return group
        group = self._start("attack", subject, unknown, clock)
        group.takes_class = sum(each.class_ == class_ for each in groups) >= _PER_CLASS
        return group

    def _sort_unsuspected(self, flows: Batch, rows: Rows, changes: ChangeMaker) -> None:
        first = rows.item(0)
        subject, unknown = flows["subject"].item(first), flows["unknown_source"].item(first)
        groups = self._groups_of(flows, first)
        for group in groups:
            if group.class_ == "scan":
                rows = self._take(group, flows, rows, group.scan_rows(flows, rows))
        new = rows[flows["changed"][rows]]
        for count, row in enumerate(new[:MAX_CHANGES].tolist(), 1):
            change, clock = changes.of_flow(flows, row), flows["clock"].item(row)
            same_peer = (g for g in groups if g.later_rows(flows, new[count - 1 : count])[0])
            found = next(same_peer, None) or self._find(change, clock)
            group = found or self._start("change", subject, unknown, clock)
            self._add_change(group, change, clock)
            joining = new[count - 1 : count if count < MAX_CHANGES else None]
            rows = self._take(group, flows, rows, np.isin(rows, joining))
            groups = self._groups_of(flows, first)
        for group in groups:
            rows = self._take(group, flows, rows, group.later_rows(flows, rows))

    def _sort_unknown(self, flows: Batch, rows: Rows, changes: ChangeMaker) -> None:
        """Sources can be spoofed, so those with few flows are grouped by their target."""
        hosts = flows["host"][rows]
        hashes = map_texts(hash, hosts, np.int64)
        _, each, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        is_busy = counts > _SPOOFED_FLOWS
        own = among(hosts, self._by_subject) | (is_busy[each] & (is_busy.sum() <= LISTED))
        left = [rows[~own]]
        for part in split_by(flows["host"], rows[own]):
            if flows["host"][part[0]] in self._by_subject or len(self._openers(flows, part)):
                self._sort_device(flows, part, changes)
            else:
                left.append(part)
        rows = np.sort(np.concatenate(left))
        for group in self._unknown:
            rows = self._gather(group, flows, rows)
        while len(openers := self._openers(flows, rows)):
            same = flows["host"][rows] == flows["host"][openers[0]]
            self._sort_device(flows, rows[same], changes)
            rows = rows[~same]
            for group in self._groups_of(flows, openers.item(0)):
                rows = self._gather(group, flows, rows)
        if self._noise or (flows["suspected"] | flows["changed"])[rows].any():
            if not self._noise:
                self._noise = FlowGroup("noise", True, flows["clock"].item(rows[0]))
                self._open[self._noise] = None
            self._take(self._noise, flows, rows, np.ones(len(rows), bool))

    def _gather(self, group: FlowGroup, flows: Batch, rows: Rows) -> Rows:
        """Add other unknown sources' flows to its target, and return the rest."""
        tally = group.main
        if not (len(rows) and tally.flows):
            return rows
        matches = flows["other"][rows] == tally.main("other")
        if not group.has_many_sources:
            if tally.flows > _SPOOFED_FLOWS * len(tally["host"]):
                return rows
            rows = self._take(
                group, flows, rows, matches & (flows["clock"][rows] <= group.clock + _BURST_S)
            )
            return self._gather(group, flows, rows) if group.has_many_sources else rows
        return self._take(group, flows, rows, matches)

    def _openers(self, flows: Batch, rows: Rows) -> Rows:
        """The rows of unknown sources that may still open an incident of their own."""
        opened = self._unknown_opened
        while len(rows) and opened and flows["clock"][rows[0]] - opened[0] > DAY:
            opened.popleft()
        rows = rows[flows["suspected"][rows] | flows["changed"][rows]]
        if len(opened) < _UNKNOWN_A_DAY and not self._noise:
            return rows
        return rows[flows["heavy"][rows] & (len(opened) < _HEAVY_A_DAY)]

    def _start(self, kind: IncidentKind, subject: str, unknown: bool, clock: float) -> FlowGroup:
        group = FlowGroup(kind, unknown, clock, clock + QUIET_S)
        self._open[group] = None
        if unknown or len(self._by_subject.get(subject, ())) >= _OWN_INCIDENTS:
            self.spare.add(group)
        self._add_subject(group, subject)
        if unknown:
            self._unknown.append(group)
            self._unknown_opened.append(clock)
            self._add_key(group, ("unknown", subject), clock)
        self._next_end = min(self._next_end, group.until)
        return group

    def _confirm(self, group: FlowGroup) -> bool:
        """Its source has turned out to be a device. Returns whether it stays unknown."""
        if group.has_many_sources:
            return True
        self._unknown.remove(group)
        self.spare.discard(group)
        return False

    def _take(self, group: FlowGroup, flows: Batch, rows: Rows, matches: Mask) -> Rows:
        if matches.any():
            self._add(group, flows, rows[matches])
        return rows[~matches]

    def _add(self, group: FlowGroup, flows: Batch, rows: Rows) -> None:
        if group.unknown_source and not flows["unknown_source"][rows[0]]:
            group.unknown_source = self._confirm(group)
        group.add(flows, rows)
        self._next_end = min(self._next_end, group.until)
        self.joined[group].append(rows)

    def _find(self, change: Change, clock: float) -> FlowGroup | None:
        for key in *change.follows, *change.keys:
            group, since = self._by_key.get(key, (None, 0))
            if not group or group.has_many_sources:
                continue
            # One device's suspicious change must not hide in an update of many.
            is_apart = clock - since > DAY or (change.is_suspicious and group.is_shared_change)
            if is_apart and key == device_key(*change.devices):
                continue
            # A scan's incident would hide a change, but does explain a new device.
            if group.class_ != "scan" or change.kind == "new device":
                return group
        return None

    def _add_change(self, group: FlowGroup, change: Change, clock: float) -> None:
        for subject in change.devices:
            self._add_subject(group, subject)
        if change.event and change.event not in group.events:
            group.events.append(change.event)
        group.clock = max(group.clock, clock)
        same = next((group.changes[k] for k in change.keys[:2] if k in group.changes), None)
        if same and same.kind == change.kind:
            same.devices |= change.devices
        elif len(group.changes) < MAX_CHANGES:
            group.changes[change.keys[0]] = change
        elif change.kind == "change":
            return  # it is full, so it must close in time for later changes to be described
        for key in change.keys:
            self._add_key(group, key, clock)
        group.until = max(group.until, clock + DAY)

    def _add_subject(self, group: FlowGroup, subject: str) -> None:
        if subject not in group.subjects:
            group.subjects[subject] = None
            self._by_subject.setdefault(subject, []).append(group)

    def _add_key(self, group: FlowGroup, key: Key, clock: float) -> None:
        holder, since = self._by_key.get(key, (None, 0))
        if holder is group:
            return
        # A device's further changes belong with its own incident, not with an update of many.
        is_own = len(group.subjects) == 1 and key == device_key(*group.subjects)
        gives_way = holder and (holder.class_ == "scan" or (is_own and holder.is_shared_change))
        if not holder or gives_way or clock - since > DAY:
            self._by_key[key] = group, clock
            group.keys.append(key)
