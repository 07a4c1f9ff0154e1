"""The known sensors and data sets, as sensors.toml and tables.toml declare them."""

from pathlib import Path
from typing import Literal

import msgspec


class Sensor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How one sensor's records become canonical flows.

    Attributes:
        columns: For each canonical or auxiliary field, its names in this sensor's files.
        optional: The same, for fields that a file may lack.
        json_keys: Top-level keys that mark its JSON form, if it has one.
        only: For an auxiliary field, the value that marks a flow among other records.
        not_ip: Protocols of records that are not IP flows.
        ticks: How many units of `ts` or `duration` make a second, where that is not one.
        dates: Whether its CSV usually has dates, which a spreadsheet may save as numbers of days.
        day_first: Whether 01/02/2024 is in February.
        layer: What its byte counts include.
        icmp: Where ICMP's type and code are, if not where Zeek has them.
        one_way: Whether each direction has its own record.
        table_to_train: Whether a labelled file has columns worth more than canonical flows.
        aliases: For each class, a pattern of its other names. The class "" means unlabelled.
    """

    columns: dict[str, tuple[str, ...]]
    optional: dict[str, tuple[str, ...]] = {}
    json_keys: tuple[str, ...] = ()
    only: dict[str, str] = {}
    not_ip: tuple[str, ...] = ()
    ticks: dict[str, int] = {}
    dates: bool = False
    day_first: bool = False
    layer: Literal["ip", "frame", "payload"] = "ip"
    icmp: Literal["fields", "src_port", "dst_port"] | None = None
    one_way: bool = False
    table_to_train: bool = False
    aliases: dict[str, str] = {}


class KnownTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What is known of a public data set. Its remaining numeric columns are features.

    Attributes:
        marks: Columns that, together, only this set has.
        header: All columns in order, for copies without a header.
        headerless: The widths that such copies have.
        labels: The column that says benign or not, then any that names the class.
        label_in_name: A pattern whose group is the label, for a set with one file a class.
        aliases: As for a sensor.
        leave_out: Columns that identify a row or give its label away.
        categories, ports, ordered, host, context: As in `Layout`.
    """

    marks: tuple[str, ...] = ()
    header: tuple[str, ...] = ()
    headerless: tuple[int, ...] = ()
    labels: tuple[str, ...] = ()
    label_in_name: str | None = None
    aliases: dict[str, str] = {}
    leave_out: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    ports: tuple[str, ...] = ()
    ordered: bool = False
    host: str | None = None
    context: tuple[str, ...] = ()


_HERE = Path(__file__).parent
SENSORS = msgspec.toml.decode((_HERE / "sensors.toml").read_bytes(), type=dict[str, Sensor])
TABLES = msgspec.toml.decode((_HERE / "tables.toml").read_bytes(), type=dict[str, KnownTable])
