"""Reads a hospital's asset list: a CSV file with a MAC, tag, model, location and owner."""

import csv
import io
import re
from itertools import islice

from edge_sdk.errors import InputError
from edge_sdk.incidents.devices import Device, as_network
from edge_sdk.text import counted, quoted

MAX_ASSETS = 200_000

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 50
_MAX_CHARS = 256
# Headings without their case, spaces and punctuation. An earlier one is preferred.
_HEADINGS = {
    "name": ("name", "devicename", "assetname"),
    "tag": ("tag", "assettag", "tagnumber", "tagno", "assetid", "assetnumber", "assetno", "asset"),
    "type": ("model", "modelname", "modelnumber", "modelno", "devicemodel", "devicetype", "type"),
    "location": ("location", "ward", "room"),
    "owner": ("owner", "department"),
    "address": ("ip", "ipaddress", "ipaddr"),
}
_MAC_HEADING = re.compile(r"\bmacs?(addr\w*)?\d*\b|(hardware|physical|ethernet) ?addr")
_MAC = re.compile(
    r"(?<![0-9a-z])(?:[0-9a-f]{1,2}(?:[-:.][0-9a-f]{1,2}){5}"
    r"|[0-9a-f]{2}(?:[-:. ]?[0-9a-f]{2}){5})(?![0-9a-z])"
)
_CONTROLS = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x1f]")  # padding, and a terminal's colours
_NOTHING = ("", "-", "n/a", "na", "none", "unknown", "tbd")


def read_assets(text: str, source: str) -> tuple[list[Device], list[str]]:
    """A device for each MAC, and a sentence for each kind of row that was left out.

    Raises:
        InputError: It is no table with a MAC column, or it has too many rows.
    """
    devices: dict[str, Device] = {}
    left_out: dict[str, list[str]] = {}
    try:
        separator, header_line, header = _find_header(text, source)
        rows = csv.reader(io.StringIO(text, None), delimiter=separator, skipinitialspace=True)
        headings = [re.sub("[^a-z0-9]", "", cell.lower()) for cell in header]
        columns = {
            field: next((headings.index(each) for each in names if each in headings), None)
            for field, names in _HEADINGS.items()
        }
        for row in rows:
            if rows.line_num <= header_line or row == header or not "".join(row).strip():
                continue
            if len(devices) >= MAX_ASSETS:
                raise InputError(f"{source}: lists more than {MAX_ASSETS:,} devices")
            cells = {f: _clean(row[n]) for f, n in columns.items() if n is not None and row[n:]}
            given = [_clean(c) for c, h in zip(row, header, strict=False) if _is_mac_heading(h)]
            if cause := _add_row(devices, cells, " / ".join(filter(None, given))):
                shown = next(filter(None, (*given, *row)))
                left_out.setdefault(cause, []).append(f"line {rows.line_num}, {quoted(shown)}")
    except csv.Error as error:
        raise InputError(f"{source}: is not a CSV file: {error}") from None
    return list(devices.values()), [
        f"{source}: left out {counted(len(lines), 'row')} {cause} (first: {lines[0]})"
        for cause, lines in left_out.items()
    ]


def _add_row(devices: dict[str, Device], cells: dict[str, str], given: str) -> str:
    """Returns why the row was left out, if it was."""
    macs = [_spell(each) for each in _MAC.findall(given.lower())]
    address = cells.get("address", "")
    if given and not macs:
        return "whose MAC cannot be read, as when a spreadsheet has made a number of it"
    if not macs and not as_network(address):
        return "with no MAC or IP address"
    name = cells.get("tag") or cells.get("name") or next(iter(macs), address)
    if any(devices[key].name != name for key in macs or [address] if key in devices):
        return "whose MAC or address an earlier row gave to another device"
    address = address if as_network(address) else ""
    type_, location, owner = (cells.get(field, "") for field in ("type", "location", "owner"))
    for mac in macs or [""]:
        devices[mac or address] = Device(
            name, mac=mac, address=address, type=type_, location=location, owner=owner
        )
    return ""


def _find_header(text: str, source: str) -> tuple[str, int, list[str]]:
    """The separator, the header's line and its cells. A title may mention MACs too."""
    known = {heading for names in _HEADINGS.values() for heading in names}
    best, best_count = None, 0
    for number, line in enumerate(islice(io.StringIO(text, None), _TITLE_ROWS), 1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            count = sum(re.sub("[^a-z0-9]", "", cell.lower()) in known for cell in cells)
            if count > best_count and any(map(_is_mac_heading, cells)):
                best, best_count = (separator, number, cells), count
    if not best:
        raise InputError(
            f"{source}: found no header with a MAC column, and one of tag, name, model, location"
            " and owner: save the asset list as CSV, with a row that names the columns"
        )
    return best


def _is_mac_heading(cell: str) -> bool:
    return bool(_MAC_HEADING.search(cell.lower().replace("_", " ")))


def _clean(cell: str) -> str:
    cell = " ".join(_CONTROLS.sub(" ", cell).split())[:_MAX_CHARS]
    return "" if cell.lower() in _NOTHING else cell


def _spell(mac: str) -> str:
    parts = re.split("[-:. ]", mac)
    digits = "".join(part.zfill(2) for part in parts)
    return bytes.fromhex(digits).hex(":")
