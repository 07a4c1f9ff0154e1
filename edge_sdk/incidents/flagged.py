"""Says who each flow of interest is between, and how it stands against its device's baseline."""

from collections.abc import Callable, Iterable, Iterator
from itertools import compress, repeat
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_sdk.devices.addresses import Scope
from edge_sdk.devices.baseline import Assessment, Baseline
from edge_sdk.devices.behaviours import Novelty, Standing
from edge_sdk.devices.identity import KnownDevice
from edge_sdk.devices.measures import DAY
from edge_sdk.devices.services import SERVICE_KINDS
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.repeats import map_texts
from edge_sdk.incidents.devices import Directory, Texts, among

Rows = NDArray[np.intp]

_STRAY_FLOWS = 2  # a probe, and its repeat
_ACCESS = [SERVICE_KINDS.index("login"), SERVICE_KINDS.index("file sharing")]
_RECURRING_CALLS = 3
_LONGEST_RETRY = 1.25  # times the behaviour's largest packets
_SCAN_CONTACTS = 10  # per hour
_FLOOD_FLOWS = 100  # per minute
_REGULAR_SPREAD = 0.5  # of the logarithms of the gaps between calls


def name_ends(flows: Batch, baseline: Baseline, directory: Directory) -> Batch:
    """Columns that name the ends of `flows`, which has each one's behaviour in `slot`.

    `host` and `peer` are the source's and the target's device names, or else their addresses.
    `alias` is the source by this flow alone, as in answers given before the device was known.
    `party` is the target as an answer names it, and `name` is its name if it has one.
    `subject` is the device that the flow is about, and `address` and `type` are that device's.
    `other` is the far end from there, as the baseline tells peers apart.
    """
    catalogue, slots = baseline.catalogue, flows["slot"]
    table, (unique, each) = catalogue.devices, np.unique(slots, return_inverse=True)
    behaviours = list(map(catalogue.behaviours.__getitem__, unique.tolist()))
    is_inbound, peers, scopes = (
        list(map(attrgetter(name), behaviours)) for name in ("inbound", "peer", "scope")
    )
    owner_slots = catalogue.table.rows["device"][unique]
    confirmed = table.times.rows["confirmed"][owner_slots]
    owner_slots[~confirmed] = catalogue.nobody.slot
    owner_slots, each_owner = np.unique(owner_slots, return_inverse=True)
    owners = [table.by_slot[slot] for slot in owner_slots.tolist()]
    receivers = {key: directory.name_of(table.by_key[key]) for key in table.by_key.keys() & peers}

    def column(values: Iterable[Any]) -> Texts:
        return np.fromiter(values, object, len(unique)).take(each)

    def of_owner(value: Callable[[KnownDevice], str]) -> Texts:
        values = ["" if device is catalogue.nobody else value(device) for device in owners]
        return np.array(values, object).take(each_owner.take(each))

    owner, learned_as = of_owner(directory.name_of), column(peers)
    receiver = column(map(receivers.get, peers, repeat("")))
    inbound = np.frombuffer(bytes(is_inbound), bool).take(each)
    remote = (np.frombuffer(bytes(scopes), np.uint8) == Scope.INTERNET) & confirmed
    is_named = remote.copy()
    is_named[remote] = [each.is_named for each in compress(behaviours, remote.tolist())]
    remote, is_named = remote.take(each), is_named.take(each) & ~inbound

    is_own = ~inbound & (owner != "")
    alias = directory.sources(flows, table)
    host = np.where(is_own, owner, alias)
    # Until a MAC is found to be a router's, the hosts behind it are filed as one device.
    by_address = is_own & (owner == of_owner(attrgetter("address")))
    host[by_address] = flows["src_ip"][by_address]
    receiver = np.where(inbound, owner, receiver)
    peer = np.where(receiver != "", receiver, directory.targets(flows, table))
    party = np.where(is_named, learned_as, peer)
    # A source that has completed an exchange with a device is not spoofed.
    conversed = (flows["src_packets"] > 2) & (flows["dst_packets"] > 1)
    received = inbound & conversed & (owner != "")
    name = np.where(party != flows["dst_ip"], party, flows.get("dst_name", ""))
    return {
        "host": host,
        "alias": alias,
        "peer": peer,
        "party": party,
        "name": name,
        "subject": np.where(received, owner, host),
        "address": np.where(received, flows["dst_ip"], flows["src_ip"]),
        "type": np.where(is_own, of_owner(attrgetter("type")), ""),
        "other": np.where(remote & (is_own | received), learned_as, party),
        "conversed": conversed,
        "unknown_source": ~(is_own | received | among(host, directory.factors)),
    }


def standing_columns(assessment: Assessment, rows: Rows, conversed: NDArray[np.bool_]) -> Batch:
    """Columns from the baseline's measures.

    `stray` is a first contact that led to no exchange, as most of a scan's are. `retry` is an
    unanswered call to a learned server, at less than a flood's rate. `heavy` is part of a flood
    or a fast scan. `rhythm` is the time that its pattern leaves between calls, or 0, and `period`
    is that time if the calls are regular. `recurs` if it has had several.
    `hourly` is so slow that only its count in an hour may show it, and that starts again each hour.
    `beside_scan` is a recurring exchange with one peer, by a source that is contacting many.
    `new_access` is a session with a local host's login or
    file sharing service, where the flow's device has never used or offered that service.
    """
    measured = assessment.measured
    calls, period, gap = (measured[n][rows] for n in ("calls", "period", "since_last_flow"))
    rates = (measured[name][rows] for name in ("new_flows_minute", "unknown_sources_minute"))
    learned = measured.rows["standing"][rows] == Standing.KNOWN
    judged = assessment.standing[rows] != Standing.UNJUDGED
    slow = measured["flows_minute"][rows] < _FLOOD_FLOWS
    is_scanning = measured["new_contacts_hour"][rows] >= _SCAN_CONTACTS
    carries_data = measured["sent_over_envelope"][rows] > 1
    carries_data |= measured["request_over_usual"][rows] > _LONGEST_RETRY
    behaviours = measured.rows[["kind", "direction", "novelty"]][rows]
    is_access = np.isin(behaviours["kind"], _ACCESS) & (behaviours["novelty"] >= Novelty.SERVICE)
    is_access &= behaviours["direction"] != Scope.INTERNET
    is_slow_scan = is_scanning & (measured["new_contacts_minute"][rows] < _SCAN_CONTACTS)
    is_slow_excess = (assessment.standing[rows] == Standing.OUTSIDE) & slow
    return {
        "standing": assessment.standing[rows],
        "changed": assessment.changed[rows],
        "stray": ~conversed & (calls == 1) & (measured["flows_hour"][rows] <= _STRAY_FLOWS),
        "retry": measured.failed[rows] & learned & judged & slow & ~carries_data,
        "new_access": conversed & is_access & (assessment.standing[rows] == Standing.NEW),
        "beside_scan": conversed & (calls >= _RECURRING_CALLS) & is_scanning,
        "heavy": np.fmax(*rates) >= _FLOOD_FLOWS,
        "rhythm": np.fmax(period, np.where(gap < DAY, gap, 0)),
        "hourly": is_slow_scan | is_slow_excess,
        "recurs": calls >= _RECURRING_CALLS,
        "period": np.where(measured["irregularity"][rows] < _REGULAR_SPREAD, period, 0),
    }


def split_by(column: Texts, rows: Rows) -> Iterator[Rows]:
    """The rows for each value of a text column, in the order of their first rows."""
    if not len(rows):
        return iter(())
    hashes = map_texts(hash, column[rows], np.int64)
    order = hashes.argsort(kind="stable")
    parts = np.split(rows[order], np.diff(hashes[order]).nonzero()[0] + 1)
    return iter(sorted(parts, key=lambda part: part.item(0)))
