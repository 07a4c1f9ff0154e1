"""Study `canonical`: the detector on only the columns that a gateway's sensor gives."""

from msgspec import structs

from bench.evaluation.column_mapping import canonical_columns
from bench.evaluation.study import BRIEF, CannotRunError, Study, StudyResult, Subject, Table
from edge_sdk.flows.layout import FLOWS


def canonical(subject: Subject) -> Study:
    if subject.data.layout == FLOWS:
        raise CannotRunError("these rows are canonical flows already")
    if not (columns := canonical_columns(subject.data)):
        raise CannotRunError("fedward does not know which of this table's columns a sensor gives")
    full = subject.experiment
    reduced = subject.varied(source=structs.replace(full.source, columns=columns))
    rows = subject.compared((yield {"the table's columns": full, "canonical": reduced}), *BRIEF)
    summary = (
        f"On the columns that a sensor gives too ({', '.join(columns)}), F1 is "
        f"{rows['canonical']['f1'].mean:.4f}. A gateway would add each host's recent history."
    )
    table = Table("The same rows, with each set of columns", "", rows)
    return StudyResult("On a sensor's columns", summary, {"figures": table})
