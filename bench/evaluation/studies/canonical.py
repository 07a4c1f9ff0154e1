"""Study `canonical`: the detector on only the columns that a gateway's sensor gives."""

from msgspec import structs

from bench.evaluation.column_mapping import canonical_columns
from bench.evaluation.study import (
    BRIEF,
    Study,
    StudyResult,
    StudyUnavailableError,
    Subject,
    Table,
)
from edge_sdk.flows.layout import FLOWS


def canonical(subject: Subject) -> Study:
    if subject.data.layout == FLOWS:
        raise StudyUnavailableError("these rows are canonical flows already")
    if not (columns := canonical_columns(subject.data)):
        raise StudyUnavailableError(
            "fedward does not know which of this table's columns a sensor gives"
        )
    source = structs.replace(subject.experiment.source, columns=columns)
    results = yield {
        "the table's columns": subject.experiment,
        "canonical": subject.varied(source=source),
    }
    rows = subject.compared(results, *BRIEF)
    return StudyResult(
        "On a sensor's columns",
        f"On the columns that a sensor gives too ({', '.join(columns)}), F1 is "
        f"{rows['canonical']['f1'].mean:.4f}. A gateway would add each host's recent history.",
        {"figures": Table("The same rows, with each set of columns", "", rows)},
    )
