"""Gathers what `fedward report` shows, from files or from a running gateway."""

import time
from pathlib import Path

from msgspec import convert

from coordinator.web.console.site_report import SiteState
from edge_sdk.cli._site import SiteSetup
from edge_sdk.detect.detector import Detector
from edge_sdk.detect.ensemble import check_reads_flows
from edge_sdk.flows import Feed, FeedSummary
from edge_sdk.flows.problems import Problem, log_problem
from edge_sdk.incidents.events import Incident
from edge_sdk.incidents.in_files import incidents_in
from edge_sdk.incidents.inventory import inventory
from edge_sdk.service.control_client import ask
from edge_sdk.text import counted, format_seconds, format_utc, in_prose

_MOST_LISTED = 1000  # the control socket's limit


def read_files(files: tuple[str, ...], model: Path, loaded: SiteSetup, is_named: bool) -> SiteState:
    problems: dict[Problem, None] = {}

    def on_problem(problem: Problem) -> None:
        log_problem(problem)
        problems[problem] = None

    detector = check_reads_flows(Detector.load(model))
    triage, baseline = loaded.triage(), loaded.baseline_for(detector)
    feed = Feed(on_problem, on_announcement=baseline.observe, payloads=loaded.settings.payloads)
    incidents = list(incidents_in(files, detector, triage, baseline, feed=feed))
    names = in_prose([Path(each).name or each for each in files], 3)
    in_summary = [*feed.summary.faults.values(), *feed.summary.notes().values()]
    damage = [str(each) for each in problems if each.message not in in_summary]
    return SiteState(
        name=loaded.settings.name if is_named else "Site report",
        source=f"{names}, judged by {model.name}",
        devices=inventory(baseline, loaded.site.directory),
        incidents=incidents,
        feeds={names: feed.summary},
        problems=list(loaded.site.problems),
        notes=[
            *damage,
            *_suppressed(triage.counts.suppressed),
            *dict.fromkeys(map(str, triage.notices)),
        ],
        answers={},
    )


def ask_gateway(loaded: SiteSetup) -> SiteState:
    path = loaded.settings.socket_path
    status = ask(path, "status")
    notes = [f"counts are for the {format_seconds(status['uptime_s'])} since the gateway started"]
    notes += _suppressed(status["suppressed"])
    notes += [f"lost, with notices of kind {kind}: {n:,}" for kind, n in status["lost"].items()]
    cases = []
    for answered in False, True:
        cases += (listed := ask(path, "list", answered=answered, most=_MOST_LISTED)["cases"])
        if len(listed) == _MOST_LISTED:
            which = "answered" if answered else "unanswered"
            notes.append(f"only the {_MOST_LISTED:,} most important {which} incidents are counted")
    return SiteState(
        name=status["name"],
        source=f"the running gateway, at {format_utc(time.time())} UTC",
        devices=inventory(loaded.gateway_baseline(), loaded.site.directory),
        incidents=[convert(case["incident"], Incident) for case in cases],
        feeds=convert(status["feeds"], dict[str, FeedSummary]),
        problems=status["problems"],
        notes=notes,
        answers={it["incident"]["id"]: it["answer"]["verdict"] for it in cases if it["answer"]},
    )


def _suppressed(counts: dict[str, int]) -> list[str]:
    return [f"{counted(n, 'flagged flow')} not reported: {why}" for why, n in counts.items()]
