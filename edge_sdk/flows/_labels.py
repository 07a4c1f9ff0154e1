"""Finds a file's label columns and maps their values to `BENIGN` or a class name."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from edge_sdk.errors import InputError
from edge_sdk.flows._records import Records
from edge_sdk.flows._values import key, text
from edge_sdk.flows.layout import BENIGN
from edge_sdk.flows.limits import MAX_NAME_CHARS
from edge_sdk.text import listed, quoted

# Each list is in order of preference, as keys.
_VERDICT_COLUMNS = (
    "label", "labels", "class", "target", "isattack", "attack", "ismalicious", "malicious",
    "isanomaly", "anomaly", "intrusion", "attacklabel", "groundtruth", "verdict",
)  # fmt: skip
_CLASS_COLUMNS = (
    "detailedlabel", "attackcat", "attackcategory", "attacktype", "attackname", "attackclass",
)  # fmt: skip
# These name a label only where they hold a word such as "normal".
_MAYBE_COLUMNS = ("attack", "class", "type", "category", "outcome", "result", "y")

BENIGN_WORDS = frozenset({BENIGN, "normal", "benigntraffic", "legitimate", "legit", "clean"})
_BENIGN_VALUES = BENIGN_WORDS | {"0", "false", "no", "none"}
_ATTACK_VALUES = frozenset({"1", "true", "yes"})
_UNLABELLED = frozenset({"", "unknown", "unlabeled", "unlabelled", "needmanuallabel", "cic"})


def normalise_label(cell: str) -> str:
    """A label in lower case, single-spaced, and safe to show in a terminal."""
    words = unicodedata.normalize("NFKC", text(cell)[:MAX_NAME_CHARS]).lower().split()
    return "".join(filter(str.isprintable, " ".join(words))).removesuffix(".")


class LabelChoice(Struct):
    """The user's label column and benign values, and which of those values have been seen."""

    column: str | None = None
    benign: Sequence[str] = ()
    seen: set[str] = set()


class Labeller:
    """Labels one file's rows. `columns` is empty if it has no labels."""

    def __init__(
        self,
        source: str,
        names: Iterable[str],
        choice: LabelChoice,
        *,
        known: Sequence[str] = (),
        aliases: Mapping[str, str],
        in_name: str | None = None,
        sample: Mapping[str, NDArray[Any]] | None = None,
    ) -> None:
        self._choice = choice
        self._benign = {normalise_label(value) for value in choice.benign} or _BENIGN_VALUES
        self._aliases, self._in_name = aliases, in_name
        by_key = {key(name): name for name in names}
        self.columns = [by_key[key(name)] for name in known if key(name) in by_key]
        if choice.column is not None:
            chosen = by_key.get(key(choice.column))
            if chosen is None:
                raise InputError(
                    f"{source}: has no label column {quoted(choice.column)}; "
                    f"its last columns are {listed(list(by_key.values())[-8:])}"
                )
            # A known class column can be blank on benign rows, so the verdict column is kept too.
            if chosen not in self.columns[1:]:
                self.columns = [chosen]
        elif not self.columns:
            self.columns = _obvious_columns(by_key, sample or {})

    def __call__(self, records: Records) -> NDArray[Any]:
        """Each record's label; "" where it has none."""
        labels = records.convert(self.columns[0], self._name)
        for column in self.columns[1:]:
            classes = records.convert(column, self._name)
            # A benign class beside an attack verdict is only a class that was not filled in.
            finer = (labels != BENIGN) & (classes != "") & (classes != BENIGN)
            named_benign = (classes == BENIGN) & bool(self._choice.benign)
            labels = np.where(finer | named_benign | (labels == ""), classes, labels)
        return labels

    def in_file_name(self, name: str) -> str:
        """The label that a file's name gives, or ""."""
        named = self._in_name and re.match(self._in_name, name.lower())
        return named[1] if named else ""

    def _name(self, cell: str) -> str:
        name = normalise_label(cell)
        name = self.in_file_name(name) or name
        if name in self._benign:
            self._choice.seen.add(name)
            return BENIGN
        for alias, pattern in self._aliases.items():
            if re.fullmatch(pattern, name):
                return alias
        if name in _UNLABELLED:
            return ""
        if name in BENIGN_WORDS:
            return BENIGN
        # Codes name no class. A 0 gets here only if the user called another value benign.
        return "attack" if name in _ATTACK_VALUES | _BENIGN_VALUES else name


def _obvious_columns(by_key: Mapping[str, str], sample: Mapping[str, NDArray[Any]]) -> list[str]:
    verdicts = [by_key[name] for name in _VERDICT_COLUMNS if name in by_key]
    classes = [by_key[name] for name in _CLASS_COLUMNS if name in by_key]
    classes += [
        by_key[name]
        for name in _MAYBE_COLUMNS
        if name in by_key
        and BENIGN_WORDS & set(map(normalise_label, set(sample.get(by_key[name], ()))))
    ]
    return list(dict.fromkeys(verdicts[:1] + classes))[: 2 if verdicts else 1]
