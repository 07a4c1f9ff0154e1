"""Converts a sensor's records to canonical flows, by its entry in sensors.toml."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_sdk.flows import _values
from edge_sdk.flows._direction import icmp_dst_ports, orient
from edge_sdk.flows._open_connections import INTERIM_NAME
from edge_sdk.flows._optional_columns import OPTIONAL_FIELDS, optional_columns
from edge_sdk.flows._records import Floats, Records, known_address
from edge_sdk.flows._side_records import EVE_EVENTS
from edge_sdk.flows._values import key
from edge_sdk.flows.layout import FLOWS, Batch
from edge_sdk.flows.limits import MAX_COUNT, MAX_SECONDS
from edge_sdk.text import listed, quoted

_TEXT_FIELDS = {"event", "path", "direction", "proto", "ip_proto", "src_ip", "dst_ip"}
_TEXT_FIELDS.update(OPTIONAL_FIELDS)
_OTHER_COUNT = {
    f"{side}_{one}": f"{side}_{other}"
    for side in ("src", "dst")
    for one, other in (("packets", "bytes"), ("bytes", "packets"))
}
_ETHERNET_BYTES = 14
_SMALLEST_FRAME_BYTES = 42
_WRAP_S = 2**32 / 1000  # NetFlow times are milliseconds in 32 bits.
_ROWS_TO_INFER_LINK = 1_000
_SPREADSHEET_DAYS = 36_526, 73_051  # from 2000 to 2100


class Sensor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How one sensor's records become canonical flows.

    Attributes:
        columns: For each canonical or auxiliary field, its names in this sensor's files.
        optional: The same, for fields that a file may lack.
        json_keys: Top-level keys that mark its JSON form, if it has one.
        only: For an auxiliary field, the value that marks a flow among other records.
        otherwise: The entry for a file that has none of those records.
        not_ip: Protocols of records that are not IP flows.
        ticks: How many units of `ts` or `duration` make a second, where that is not one.
        dates: Whether its CSV usually has dates, which a spreadsheet may save as numbers of days.
        day_first: Whether 01/02/2024 is in February.
        layer: What its byte counts include.
        icmp: Where ICMP's type and code are, if not where Zeek has them.
        one_way: Whether each direction has its own record.
        first_sender: Whether a record's source is whoever sent its first packet.
        table_to_train: Whether to train on a labelled file's own columns, which hold more.
        aliases: For each class, a pattern of its other names. The class "" means unlabelled.
    """

    columns: dict[str, tuple[str, ...]]
    optional: dict[str, tuple[str, ...]] = {}
    json_keys: tuple[str, ...] = ()
    only: dict[str, str] = {}
    otherwise: str = ""
    not_ip: tuple[str, ...] = ()
    ticks: dict[str, int] = {}
    dates: bool = False
    day_first: bool = False
    layer: Literal["ip", "frame", "payload"] = "ip"
    icmp: Literal["fields", "src_port", "dst_port"] | None = None
    one_way: bool = False
    first_sender: bool = False
    table_to_train: bool = False
    aliases: dict[str, str] = {}


SENSORS = msgspec.toml.decode(
    Path(__file__).with_name("sensors.toml").read_bytes(), type=dict[str, Sensor]
)


def match_header(names: list[str]) -> tuple[Sensor, dict[str, str]] | None:
    """The sensor that writes these columns, and the column for each of its fields."""
    for sensor in SENSORS.values():
        columns = _found(sensor.columns | sensor.optional, names)
        if columns.keys() >= sensor.columns.keys():
            return sensor, columns
    return None


def match_keys(names: list[str]) -> tuple[Sensor, dict[str, str]] | None:
    """As `match_header`, for JSON, where any record may omit a key that later ones have."""
    for sensor in SENSORS.values():
        if sensor.json_keys and set(names).issuperset(sensor.json_keys):
            return sensor, json_columns(sensor)
    return None


def json_columns(sensor: Sensor) -> dict[str, str]:
    return {field: names[0] for field, names in (sensor.columns | sensor.optional).items()}


def why_not_flows(names: list[str]) -> str:
    """What a file lacks to be read as flows, judged by the sensor that it is nearest to."""
    found = {name: _found(sensor.columns, names) for name, sensor in SENSORS.items()}
    nearest = max(found, key=lambda name: len(found[name]))
    if len(found[nearest]) < 5 or nearest == "fedward":
        known = ", ".join(name for name in list(SENSORS)[1:] if " " not in name)
        return (
            "is not a sensor's flow log, with each flow's time, addresses, ports, packets and "
            f"bytes (known: {known}, pcap)"
        )
    columns = SENSORS[nearest].columns
    missing = [columns[field][0] for field in columns if field not in found[nearest]]
    return f"looks like {nearest} output, but flows need {listed(missing)} too: export those"


def _found(fields: dict[str, tuple[str, ...]], names: list[str]) -> dict[str, str]:
    by_key = {key(name): name for name in names}
    return {
        field: by_key[key(spelling)]
        for field, spellings in fields.items()
        for spelling in reversed(spellings)
        if key(spelling) in by_key
    }


class SensorColumns:
    """Converts one file's records to canonical flows."""

    layout = FLOWS

    def __init__(
        self,
        sensor: Sensor,
        columns: dict[str, str],
        link_bytes: int | None,
        warn: Callable[[str], object],
    ) -> None:
        self.wanted = {column: field not in _TEXT_FIELDS for field, column in columns.items()}
        self._sensor = sensor
        self._columns = columns
        self._link_bytes = link_bytes
        self._layer = sensor.layer
        self._duration_ticks = sensor.ticks.get("duration", 1)
        self._units_known = "packet_rate" not in columns
        self._rows_seen = 0
        self._warned_of_days = False
        self._warn = warn

    def __call__(self, records: Records) -> Batch:
        sensor, columns = self._sensor, self._columns
        for field, value in sensor.only.items():
            kinds = records.convert(columns[field], lambda cell: cell.strip().lower())
            for kind in EVE_EVENTS:  # These are read for names, and so not passed over.
                records.good &= kinds != kind
            records.skip_kinds(kinds != value, kinds, "events")
        proto = records.convert(columns["proto"], _values.protocol)
        if sensor.not_ip:
            not_ip = np.fromiter(map(set(sensor.not_ip).__contains__, proto), bool, len(proto))
            records.skip_kinds(not_ip, proto, "instead of IP")
        if "ip_proto" in columns and (unnamed := proto == "unknown_transport").any():
            numbered = records.convert(
                columns["ip_proto"],
                lambda c: _values.protocol(_values.text(c) or "unknown_transport"),
            )
            proto[unnamed] = numbered[unnamed]

        if not self._units_known:
            self._find_units(records)
        flows = {**self._times(records), "proto": proto}
        dotted = proto == "icmp" if sensor.icmp == "dst_port" else None
        for side in "src", "dst":
            flows[f"{side}_ip"] = records.convert(columns[f"{side}_ip"], known_address)
            flows[f"{side}_port"] = self._amount(
                records, f"{side}_port", 65535, _values.port, exempt=dotted
            )
        for unit in "packets", "bytes":
            flows[f"src_{unit}"] = sent = self._amount(records, f"src_{unit}")
            is_total = key(columns.get(f"dst_{unit}", "")) in ("totpkts", "totbytes")
            flows[f"dst_{unit}"] = self._amount(records, f"dst_{unit}", less=sent * is_total)
        if sensor.icmp:
            self._icmp_ports(records, flows)
        for name in "port", "packets", "bytes":
            for side in "src", "dst":
                flows[f"{side}_{name}"] = np.rint(flows[f"{side}_{name}"]).astype(np.int64)
        if self._layer == "frame":
            self._remove_link_headers(flows, records.good)
        elif self._layer == "payload":
            self._add_headers(records, flows)
        flows |= optional_columns(records, columns, flows)
        if "path" in columns and not records.is_blank(columns["path"]):
            interim = records.convert(columns["path"], INTERIM_NAME.fullmatch, bool)
            if interim.any():
                flows["interim"] = interim
        if sensor.first_sender:
            orient(flows, ~self._may_be_opener(records, flows))
        elif "direction" in columns:
            orient(flows, records.convert(columns["direction"], lambda cell: "?" in cell, bool))
        return flows

    def _find_units(self, records: Records) -> None:
        """CICFlowMeter's ports to other languages keep its columns, but not always its units."""
        duration, rate, sent, received, src_bytes = (
            records.numbers(self._columns[field])
            for field in ("duration", "packet_rate", "src_packets", "dst_packets", "src_bytes")
        )
        # The Python port counts whole frames, where the original counts payload.
        is_port = self._columns["packet_rate"] == "flow_pkts_s"
        if is_port and not (src_bytes < _SMALLEST_FRAME_BYTES * sent).any():
            self._layer = "frame"
        ticks = duration * rate / (sent + received)
        if len(ticks := ticks[np.isfinite(ticks) & (ticks > 0)]):
            self._duration_ticks = 1000 ** int(
                np.clip(np.rint(np.log10(np.median(ticks)) / 3), 0, 3)
            )
            self._units_known = True

    def _may_be_opener(self, records: Records, flows: Batch) -> NDArray[np.bool_]:
        """The flows whose first packet may have been a bare SYN, as in a scan from port 53."""
        packets = flows["src_packets"] + flows["dst_packets"]
        if not self._columns.keys() >= {"syns", "acks", "resets"}:
            lone: NDArray[np.bool_] = (packets == 1) & (flows["proto"] == "tcp")
            return lone
        syns, acks, resets = (records.numbers(self._columns[n]) for n in ("syns", "acks", "resets"))
        refused = (resets > 0) & (packets == 2)
        began: NDArray[np.bool_] = (syns > 1) | ((syns > 0) & ((acks == 0) | refused))
        return began

    def _times(self, records: Records) -> Batch:
        columns, ticks = self._columns, self._sensor.ticks
        ts = records.times(columns["ts"], day_first=self._sensor.day_first) / ticks.get("ts", 1)
        self._read_days(records, ts)
        ts[ts > 10 * MAX_SECONDS] /= 1000  # Zeek can be set to write milliseconds.
        records.reject(~(np.abs(ts) <= MAX_SECONDS), columns["ts"], "is not a time")
        if "end" in columns:
            column = columns["end"]
            duration = np.round(np.clip(records.times(column), 0, 3 * MAX_SECONDS) - ts, 6)
        else:
            column = columns["duration"]
            duration = records.numbers(column, whole=self._duration_ticks > 1)
            duration /= self._duration_ticks
        self._repair_times(records, ts, duration)
        records.reject(duration > MAX_SECONDS, column, "is out of range")
        # Unset is 0, and so is the negative duration of packets that came out of order.
        return {"ts": ts, "duration": np.fmax(duration, 0)}

    def _repair_times(self, records: Records, ts: Floats, duration: Floats) -> None:
        columns = self._columns
        if (long := (duration > 86_400) & records.good).any():
            # An end that is a moment before the start wraps round to 49.7 days.
            right = np.where(abs(duration - _WRAP_S) < 3600, 0, duration)
            if "last" in columns:
                stated = _other_times(records, columns["last"], long) - ts
                right = np.where(
                    (stated >= 0) & (stated < right - 3600) | (right == 0), stated, right
                )
            wrong = long & (right != duration)
            duration[wrong] = right[wrong]
            records.summary.repair("an impossible duration", int(wrong.sum()))
        if "received" in columns and (unset := (abs(ts) < 86_400) & records.good).any():
            received = _other_times(records, columns["received"], unset)
            unset &= received > 86_400
            ts[unset] = (received - np.nan_to_num(duration))[unset]
            records.summary.repair("no time but the collector's", int(unset.sum()))

    def _read_days(self, records: Records, ts: Floats) -> None:
        """A spreadsheet's number for a date could also be a clock that was never set."""
        days = (ts >= _SPREADSHEET_DAYS[0]) & (ts < _SPREADSHEET_DAYS[1]) & records.good
        if not days.any():
            return
        if not self._warned_of_days:
            self._warned_of_days, column = True, self._columns["ts"]
            reading = "a spreadsheet's date"
            if not self._sensor.dates:
                reading = f"seconds: if it is {reading}, save it as 2024-01-31 23:59:59"
            cell = records.cells(column)[days.argmax()]
            self._warn(f"{quoted(column)}: a time such as {quoted(cell)} is read as {reading}")
        if self._sensor.dates:
            ts[days] = list(map(_values.spreadsheet_time, ts[days].tolist()))

    def _amount(
        self,
        records: Records,
        field: str,
        most: int = MAX_COUNT,
        parse: Callable[[str, str], float] = _values.number,
        *,
        less: Floats | int = 0,
        exempt: NDArray[np.bool_] | None = None,
    ) -> Floats:
        if field not in self._columns:
            return np.zeros(len(records.good))
        values = records.whole_numbers(self._columns[field], parse, exempt=exempt) - less
        wrong = (values < 0) | (values > most)
        records.reject(wrong, self._columns[field], "is out of range")
        missing = np.isnan(values)
        # A column that is blank throughout is the sensor's fault, which the feed reports.
        if field in _OTHER_COUNT and missing.any() and not missing.all():
            other = records.numbers(self._columns.get(_OTHER_COUNT[field], self._columns[field]))
            records.reject(missing & (other > 0), self._columns[field], "is not a count")
        values[wrong | missing] = 0
        return values

    def _icmp_ports(self, records: Records, flows: Batch) -> None:
        icmp = flows["proto"] == "icmp"
        if not icmp.any():
            return
        if self._sensor.icmp == "fields":
            icmp &= ~np.isnan(records.numbers(self._columns["icmp_type"]))
            kind, code = (self._amount(records, name, 255) for name in ("icmp_type", "icmp_code"))
        elif self._sensor.icmp == "src_port":
            code, kind = np.divmod(flows["src_port"], 256)
        else:  # nfdump has written both 256 * type + code and "type.code".
            kind, code = np.divmod(flows["dst_port"], 256)
            for at in np.flatnonzero(icmp):
                cell = records.cells(self._columns["dst_port"])[at]
                if dotted := re.fullmatch(r"\s*(1?\d?\d)\.(\d{1,3})\s*", cell):
                    kind[at], code[at] = map(int, dotted.groups())
        flows["src_port"][icmp] = kind[icmp]
        flows["dst_port"][icmp] = icmp_dst_ports(kind, code)[icmp]

    def _remove_link_headers(self, flows: Batch, good: NDArray[np.bool_]) -> None:
        """Files do not state their link type. Assume Ethernet, unless packets are too small."""
        if self._link_bytes is None and self._rows_seen < _ROWS_TO_INFER_LINK:
            least = _ip_header_bytes(flows) + np.where(flows["proto"] == "tcp", 20, 8)
            too_small = np.zeros_like(good)
            for side in "src", "dst":
                spare = flows[f"{side}_bytes"] / np.maximum(flows[f"{side}_packets"], 1) - least
                too_small |= (spare >= 0) & (spare < _ETHERNET_BYTES)
            self._rows_seen += int(good.sum())
            if (too_small & good).sum() > good.sum() / 200:
                self._link_bytes = 0
                self._warn("its packets are too small for Ethernet, so its bytes count as IP bytes")
        link = _ETHERNET_BYTES if self._link_bytes is None else self._link_bytes
        for side in "src", "dst":
            flows[f"{side}_bytes"] = np.maximum(
                flows[f"{side}_bytes"] - link * flows[f"{side}_packets"], 0
            )

    def _add_headers(self, records: Records, flows: Batch) -> None:
        ip, tcp = _ip_header_bytes(flows), flows["proto"] == "tcp"
        for side in "src", "dst":
            packets = flows[f"{side}_packets"]
            # The stated header lengths can overflow, so clamp them to what TCP allows.
            stated = records.numbers(self._columns[f"{side}_headers"], whole=True)
            headers = np.fmin(np.fmax(stated, 20 * packets), 60 * packets).astype(np.int64)
            flows[f"{side}_bytes"] += ip * packets + np.where(tcp, headers, 8 * packets)


def _other_times(records: Records, column: str, rows: NDArray[np.bool_]) -> Floats:
    """The times of some rows, from a column that a flow can do without. NaN where unreadable."""
    times, cells = np.full(len(rows), np.nan), records.cells(column)
    for at in np.flatnonzero(rows).tolist():
        with suppress(ValueError):
            times[at] = _values.time(cells[at])
    return times


def _ip_header_bytes(flows: Batch) -> NDArray[Any]:
    return np.where(np.char.find(flows["src_ip"].astype("U5"), ":") < 0, 20, 40)
