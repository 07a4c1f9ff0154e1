"""`fedward review`: lists and answers a gateway's incidents."""

import os
import re
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edge_sdk.cli import settings_argument
from edge_sdk.text import counted, format_utc, printable

if TYPE_CHECKING:
    from edge_sdk.incidents.answers import ReviewItem
    from edge_sdk.incidents.scope import Widening

_VERDICTS = ("attack", "benign", "allow", "undo")
_UNITS_S = {"m": 60, "h": 3600, "d": 86_400}
_MAX_LISTED = 1000


def _parse_time(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if ago := re.fullmatch(r"(\d{1,9}) ?([mhd])", text.strip().lower()):
        return time.time() - int(ago[1]) * _UNITS_S[ago[2]]
    try:
        when = datetime.fromisoformat(text.strip().upper().replace("Z", "+00:00"))
    except ValueError:
        raise click.BadParameter(
            "give a time such as 2030-06-30, 2030-06-30T14:00 or 12h"
        ) from None
    return when.replace(tzinfo=when.tzinfo or timezone.utc).timestamp()


@click.command("review")
@settings_argument
@click.argument("words", nargs=-1, metavar=f"[ID]... [{'|'.join(_VERDICTS)}]")
@click.option("--device", help="Only incidents with this name or address at an end.")
@click.option(
    "--class",
    "class_",
    help="Only incidents of this class or kind. With IDs and `attack`: the class to record.",
)
@click.option(
    "--severity",
    type=click.Choice(["low", "medium", "high", "critical"], case_sensitive=False),
    help="Only incidents of this severity or above.",
)
@click.option("--since", callback=_parse_time, metavar="TIME", help="In UTC, or as in 12h or 7d.")
@click.option("--before", callback=_parse_time, metavar="TIME", help="Likewise.")
@click.option(
    "--until",
    type=click.DateTime(["%Y-%m-%d"]),
    metavar="YYYY-MM-DD",
    help="The last day on which the answer settles repeats. `allow` needs it.",
)
@click.option(
    "--widen",
    type=click.Choice(["type", "site", "ports"], case_sensitive=False),
    multiple=True,
    help="Cover these peers for every device of the type or of the site, or on every port.",
)
@click.option("--note", help="The reason, for the audit log.")
@click.option("--by", help="Your name, recorded beside your account's.")
@click.option("--yes", is_flag=True, help="Answer all that the filters match, without asking.")
@click.option("--answered", is_flag=True, help="List the answered incidents.")
@click.option(
    "--most", type=click.IntRange(1, _MAX_LISTED), help="How many to list; 20 by default."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON line per incident.")
def command(
    settings: Path,
    words: tuple[str, ...],
    class_: str | None,
    until: datetime | None,
    widen: tuple["Widening", ...],
    note: str | None,
    by: str | None,
    yes: bool,
    answered: bool,
    most: int | None,
    as_json: bool,
    **filters: str | float | None,
) -> None:
    """List a running gateway's incidents, most important first, or answer them.

    With an ID, or its first few characters, show that incident. A verdict answers the IDs before
    it, or all the incidents that the filters match. An answer goes into the audit log and settles
    repeats within the scope that is printed; attack and benign also become training rows.
    """
    from msgspec import json

    from edge_sdk.service.control_client import find_socket

    ids = list(words)
    verdict = ids.pop().lower() if ids and ids[-1].lower() in _VERDICTS else None
    if "" in (class_, filters["device"]):  # a script's unset variable must not match them all
        raise click.UsageError("--device and --class cannot be empty.")
    only = {name: value for name, value in filters.items() if value is not None}
    if class_ and not ids:
        only["class"], class_ = class_, ""
    if (class_ or until or note or widen) and verdict in (None, "undo"):
        raise click.UsageError(
            "--until, --note, --widen and an ID's --class go with attack, benign or allow."
        )
    if (ids and only) or (verdict and not (ids or only)):
        raise click.UsageError("Choose the incidents either by their IDs or by filters.")

    answered, most = answered or verdict == "undo", most or (_MAX_LISTED if verdict else 20)
    socket = find_socket(settings)
    if ids:
        shown = (case for id_ in ids for case in _ask(socket, "show", id=id_))
        cases = list({case.incident.id: case for case in shown}.values())
    else:
        cases = _ask(socket, "list", answered=answered, most=most, only=only)
    if verdict and cases:
        by = by or os.environ.get("SUDO_USER", "")
        answer = {"verdict": verdict, "class": class_ or "", "note": note or "", "by": by}
        answer_until = answer | {"until": until and until.date()}
        cases = _answer(socket, cases, answer_until, widen, must_confirm=not (ids or yes))
    for case in cases:
        in_full = bool(ids and not verdict)
        click.echo(json.encode(case) if as_json else _lines(_describe(case, in_full)) + "\n")
    if not cases:
        nothing = "Nothing has been answered." if answered else "Nothing is waiting."
        click.echo("Nothing matches." if only else nothing, err=True)
    elif not ids and len(cases) == most:
        click.echo(f"These are the first {most:,}, and there may be more.", err=True)


def _ask(socket: Path, name: str, **arguments: object) -> list["ReviewItem"]:
    from msgspec import convert

    from edge_sdk.incidents.answers import ReviewItem
    from edge_sdk.service.control_client import ask

    return convert(ask(socket, name, **arguments)["cases"], list[ReviewItem])


def _answer(
    socket: Path,
    cases: list["ReviewItem"],
    answer: dict[str, Any],
    widenings: tuple["Widening", ...],
    *,
    must_confirm: bool,
) -> list["ReviewItem"]:
    """The gateway gets the scopes that were printed, even if an incident has grown since."""
    scopes = {case.incident.id: case.scope for case in cases}
    for widening in widenings:
        scopes = {id_: scope.widened(widening) for id_, scope in scopes.items()}
    click.echo(_lines(f"{id_} covers {scope}." for id_, scope in scopes.items()), err=True)
    verdict = answer["verdict"]
    if must_confirm:
        question = f"Apply `{verdict}` to {counted(len(cases), 'incident')}?"
        click.confirm(question, abort=True, err=True)
    if verdict == "undo":
        return [_ask(socket, "undo", id=id_, by=answer["by"])[0] for id_ in scopes]
    return [
        _ask(socket, "answer", id=id_, answer=answer, scope=scope)[0]
        for id_, scope in scopes.items()
    ]


def _lines(lines: Iterator[str]) -> str:
    return "\n".join(printable(line).rstrip() for line in lines)


def _describe(case: "ReviewItem", in_full: bool) -> Iterator[str]:
    from edge_sdk.incidents.wording import in_words

    incident, answer = case.incident, case.answer
    state = "closed" if incident.state == "closed" else "open"
    budget = ", over the day's budget" if case.over_budget else ""
    yield f"{incident.id}  {incident.title}  (cost {incident.cost:.3g}, {state}{budget})"
    yield f"  {incident.measures}, {format_utc(incident.first)} to {format_utc(incident.last)} UTC"
    yield f"  {incident.reason}"
    if in_full:
        yield from (f"  {each}" for each in incident.changes if each not in incident.reason)
    for example in incident.examples if in_full else ():
        if example.top:
            flow = example.flow
            yield (
                f"  {flow.src_ip} port {flow.src_port} to {flow.dst_ip} port {flow.dst_port},"
                f" {flow.proto}: p {example.p:.2f}, faithfulness {example.faithfulness:.2f}"
            )
            yield from (f"    {each.contribution:+6.2f}  {in_words(each)}" for each in example.top)
    yield f"  {'The answer covers' if answer else 'An answer would cover'} {case.scope}."
    if answer:
        verdict = f"{answer.verdict} {answer.class_}".strip()
        yield f"  Answered {verdict} by {answer.by}, until {answer.until}. {answer.note}"
