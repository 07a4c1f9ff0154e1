"""`fedward review`: lists and answers a gateway's incidents."""

import json
import os
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from edge_sdk.cli import settings_argument
from edge_sdk.cli.gateway import ask_gateway


@click.command("review")
@settings_argument
@click.argument("incident", required=False, metavar="[ID]")
@click.argument(
    "verdict",
    required=False,
    type=click.Choice(["attack", "benign", "allow", "undo"], case_sensitive=False),
)
@click.option("--class", "class_", default="", help="An attack's class, if not the one shown.")
@click.option(
    "--until",
    type=click.DateTime(["%Y-%m-%d"]),
    metavar="YYYY-MM-DD",
    help="The last day on which the answer settles repeats. `allow` needs it.",
)
@click.option("--note", default="", help="The reason, for the audit log.")
@click.option("--by", default="", help="Your name, recorded beside your account's.")
@click.option("--answered", is_flag=True, help="List the answered incidents.")
@click.option("--most", default=20, type=click.IntRange(1, 1000), help="How many to list.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON line per incident.")
def command(
    settings: Path,
    incident: str | None,
    verdict: str | None,
    class_: str,
    until: datetime | None,
    note: str,
    by: str,
    answered: bool,
    most: int,
    as_json: bool,
) -> None:
    """List a running gateway's referrals and incidents, most costly first, or answer one.

    With an ID, or its first few characters, show that incident. An answer goes into the audit
    log and settles the incident's repeats at once; attack and benign also become training rows.
    """
    if (class_ or until or note) and verdict in (None, "undo"):
        raise click.UsageError("--class, --until and --note go with attack, benign or allow.")
    by = by or os.environ.get("SUDO_USER", "")
    if incident is None:
        reply = ask_gateway(settings, "list", answered=answered, most=most)
    elif verdict is None:
        reply = ask_gateway(settings, "show", id=incident)
    elif verdict == "undo":
        reply = ask_gateway(settings, "undo", id=incident, by=by)
    else:
        answer = {"verdict": verdict, "class": class_, "note": note, "by": by}
        reply = ask_gateway(
            settings, "answer", id=incident, answer=answer | {"until": until and until.date()}
        )
    for case in reply["cases"]:
        click.echo(json.dumps(case) if as_json else _describe(case, bool(incident and not verdict)))
    if not reply["cases"]:
        click.echo("Nothing has been answered." if answered else "Nothing is waiting.", err=True)


def _describe(fields: dict[str, Any], in_full: bool) -> str:
    from msgspec import convert

    from edge_sdk.gateway.review_queue import ReviewItem
    from edge_sdk.incidents.wording import in_words
    from edge_sdk.text import counted, format_utc, printable

    case = convert(fields, ReviewItem)
    incident, answer = case.incident, case.answer
    first, last = format_utc(incident.first), format_utc(incident.last)
    state = "closed" if incident.state == "closed" else "open"
    lines = [
        f"{incident.id}  {incident.title}  (cost {incident.cost:.3g}, p {incident.p:.2f}, {state})",
        f"  {counted(incident.flows, 'flow')}, {first} to {last} UTC",
        f"  {incident.reason}",
    ]
    for example in incident.examples if in_full else ():
        flow = example.flow
        lines.append(
            f"  {flow.src_ip} port {flow.src_port} to {flow.dst_ip} port {flow.dst_port},"
            f" {flow.proto}: p {example.p:.2f}, faithfulness {example.faithfulness:.2f}"
        )
        lines += [f"    {each.contribution:+6.2f}  {in_words(each)}" for each in example.top]
    if answer:
        verdict = f"{answer.verdict} {answer.class_}".strip()
        lines.append(f"  Answered {verdict} by {answer.by}, until {answer.until}. {answer.note}")
    return "\n".join(printable(line).rstrip() for line in lines) + "\n"
