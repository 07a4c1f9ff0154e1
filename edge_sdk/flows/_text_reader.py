"""Converts a text file's lines to batches. It does no I/O, so files and live logs share it."""

import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from edge_sdk.errors import InputError
from edge_sdk.flows._delimited import Delimited, find_header
from edge_sdk.flows._direction import Pairer
from edge_sdk.flows._jsonlines import JsonLines, find_keys
from edge_sdk.flows._labels import LabelChoice, Labeller
from edge_sdk.flows._open_connections import INTERIM_NAME
from edge_sdk.flows._records import Records
from edge_sdk.flows._sensors import (
    SENSORS,
    Sensor,
    SensorColumns,
    json_columns,
    match_header,
    match_keys,
    why_not_flows,
)
from edge_sdk.flows._side_records import SideRecords, count_lines, split_at_headers
from edge_sdk.flows.batches import text_column
from edge_sdk.flows.layout import FLOWS, Batch, Layout
from edge_sdk.flows.limits import MAX_LINE_BYTES
from edge_sdk.flows.payloads import PayloadReader
from edge_sdk.flows.problems import Tally
from edge_sdk.text import listed

if TYPE_CHECKING:
    from edge_sdk.flows._tables import TableColumns

_SAMPLE_CELLS = 100_000
_EVE_FLOW_EVENT = re.compile(r'"event_type" ?: ?"((?:net)?flow)"')


def decode(block: bytes) -> str:
    """Whole lines as text, each ending in a line feed."""
    text = block.decode("utf-8-sig", "replace")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text if text.endswith("\n") else f"{text}\n"


class _Format(NamedTuple):
    """The parser, the columns and the labels that go with one header."""

    parser: Delimited | JsonLines
    columns: "SensorColumns | TableColumns"
    labeller: Labeller
    file_label: str = ""  # of every row, where the file's name gives it
    pairer: Pairer | None = None
    sensor: Sensor | None = None


class TextReader:
    """Recognises a file from its first lines, then converts whatever lines it is fed.

    Attributes:
        layout: What the batches hold, once known.
        line, row: The numbers of the next line, from 1, and of the next record, from 0.
        side: Reads the records that are not flows, but give names or announcements.
        header: The line that names the columns, if there is one.
    """

    def __init__(
        self,
        tally: Tally,
        layout: Layout | None,
        *,
        training: LabelChoice | None = None,
        link_bytes: int | None = None,
        payloads: PayloadReader | None = None,
    ) -> None:
        self.side = SideRecords(payloads, tally)
        self.layout = layout
        self.line, self.row = 1, 0
        self.header = ""
        self._tally = tally
        self._training = training
        self._link_bytes = link_bytes
        self._preamble = ""
        self._format: _Format | None = None
        self._named_interim = bool(INTERIM_NAME.search(PurePath(tally.source).name))
        self._interim, self._log_name = False, ""
        self._event_seen = False

    @property
    def recognised(self) -> bool:
        return self._format is not None

    @property
    def is_canonical(self) -> bool:
        """Whether a program wrote canonical flows. As from `submit`, a repeat is another flow."""
        return self._format is not None and self._format.sensor is SENSORS["fedward"]

    def feed(self, text: str, *, later: list[str] | None = None) -> Iterator[Batch]:
        """Convert whole lines. `later`, the rest of the file, helps to infer a table's columns."""
        # Zeek logs that were joined end to end can each have other columns.
        for part in split_at_headers(text):
            log_name = self._log_name
            if "#" in part and "#path\t" in part:  # It belongs to the header that comes next.
                self._log_name = part.rpartition("#path\t")[2].partition("\n")[0].strip()
            if self.layout is None or self.layout.name == FLOWS.name:
                taken, part = self.side.take(part, self.line)
                self.line, self.row = self.line + taken, self.row + taken
                if not part:
                    continue
            if self._format is None or part.startswith("#fields\t"):
                self._interim = self._named_interim or bool(INTERIM_NAME.fullmatch(log_name))
                part = self._recognise(self._preamble + part, later or [])
            if part and self._format:
                if not self._event_seen:
                    yield from self._choose_events(self._format, part)
                batch = self._convert(self._format, part)
                if len(batch["row"]):
                    yield batch

    def flush(self) -> list[Batch]:
        """The flows that were held back to wait for their replies."""
        return self._format.pairer.flush() if self._format and self._format.pairer else []

    def _choose_events(self, form: _Format, text: str) -> list[Batch]:
        """Read EVE's netflow events until a flow event comes: a log with both has flows twice."""
        usual = SENSORS["Suricata"]
        other = SENSORS[usual.otherwise]
        if not isinstance(form.parser, JsonLines) or form.sensor not in (usual, other):
            self._event_seen = True
            return []
        events = set(_EVE_FLOW_EVENT.findall(form.parser.unwrap(text)))
        self._event_seen = usual.only["event"] in events
        sensor = usual if self._event_seen else other
        if not events or sensor is form.sensor:
            return []
        held = self.flush()
        self._format = self._sensor_format(form.parser, sensor, json_columns(sensor))
        return held

    def _sensor_format(
        self, parser: Delimited | JsonLines, sensor: Sensor, fields: dict[str, str]
    ) -> _Format:
        tally, choice = self._tally, self._training or LabelChoice()
        columns = SensorColumns(sensor, fields, self._link_bytes, tally.warn)
        labeller = Labeller(tally.source, parser.names, choice, aliases=sensor.aliases)
        # A sensor has many columns that flows do not need, but these were added by the user.
        used = {*fields.values(), *labeller.columns, "row"}
        if sensor is SENSORS["fedward"] and (extra := [n for n in parser.names if n not in used]):
            tally.warn(f"does not use {listed(extra, 20)}: a flow has no such field")
        pairer = Pairer(tally.summary) if sensor.one_way else None
        return _Format(parser, columns, labeller, pairer=pairer, sensor=sensor)

    def _recognise(self, text: str, later: list[str]) -> str:
        """Take the header off `text` and return the rest."""
        source = self._tally.source
        if text.count("\0", 0, 1024) > min(len(text), 1024) / 10:
            raise InputError(f"{source}: is not a capture or UTF-8 text: save it as CSV in UTF-8")
        parser: Delimited | JsonLines | None = find_keys(text)
        header_lines = 0
        if parser is None:
            if re.match(r'\s*(\[\s*)?\{\s*"', text):
                raise InputError(f"{source}: JSON needs one whole object per line: try jq -c")
            found = find_header(text, source)
            if found is None:
                self._preamble = text[:MAX_LINE_BYTES]
                return ""
            parser, header_lines = found
        self._preamble = ""
        *above, text = text.split("\n", header_lines)
        self._format = self._choose_format(parser, [text, *later])
        self.layout = self._format.columns.layout
        self.line += header_lines
        self.header = f"{above[-1]}\n" if above else ""
        return text

    def _choose_format(self, parser: Delimited | JsonLines, blocks: list[str]) -> _Format:
        source, names, layout = self._tally.source, parser.names, self.layout
        choice, is_json = self._training or LabelChoice(), isinstance(parser, JsonLines)
        sensor, fields = (match_keys if is_json else match_header)(names) or (None, {})
        if layout is None:
            as_flows = is_json or (sensor and not (self._training and sensor.table_to_train))
        else:
            as_flows = layout.name == FLOWS.name
        if as_flows:
            if sensor is None:
                raise InputError(f"{source}: {why_not_flows(names)}")
            return self._sensor_format(parser, sensor, fields)
        if is_json and layout:
            raise InputError(f"{source}: is JSON, but the detector reads a table ({layout.name})")

        from edge_sdk.flows._tables import TableColumns, infer_layout, known_table, known_tables

        table = known_tables().get(layout.name if layout else "") or known_table(names)[1]
        records = _sample(parser, blocks)
        # A known set's labels and a given layout leave nothing to infer.
        sample = {} if layout and table.labels else {name: records.convert(name) for name in names}
        labeller = Labeller(
            source,
            names,
            choice,
            known=table.labels,
            aliases=table.aliases,
            in_name=table.label_in_name,
            sample=sample,
        )
        if layout is None:
            labels = labeller(records) if labeller.columns else None
            layout = infer_layout(source, sample, labeller.columns, labels, self._tally.warn)
        file_label = labeller.in_file_name(PurePath(source).name)
        return _Format(parser, TableColumns(source, names, layout), labeller, file_label)

    def _convert(self, form: _Format, text: str) -> Batch:
        lines = range(self.line, self.line + count_lines(text))
        wanted = form.columns.wanted | dict.fromkeys(form.labeller.columns, False)
        records, rows = form.parser.parse(text, wanted, self._tally, lines=lines, row=self.row)
        # Out-of-range values may overflow before they are rejected.
        with np.errstate(all="ignore"):
            columns = form.columns(records)
        if form.labeller.columns:
            columns["label"] = form.labeller(records)
        elif form.file_label:
            columns["label"] = text_column(form.file_label, len(records.good))
        if self._interim and form.sensor is SENSORS["Zeek"]:
            columns["interim"] = np.ones(len(records.good), bool)
        self.line, self.row = lines.stop, self.row + rows
        batch = records.batch(columns)
        return form.pairer.pair(batch) if form.pairer and len(batch["row"]) else batch


def _sample(parser: Delimited | JsonLines, blocks: list[str]) -> Records:
    """Rows from all through the blocks, since files are often sorted by class."""
    rows = max(_SAMPLE_CELLS // len(parser.names), 200)
    step = sum(block.count("\n") for block in blocks) // rows + 1
    text = "".join(f"{line}\n" for block in blocks for line in block.split("\n")[:-1:step])
    wanted, silent = dict.fromkeys(parser.names, False), Tally("", lambda problem: None)
    return parser.parse(text, wanted, silent, lines=range(text.count("\n")), row=0)[0]
