"""What the commands that read a site's traffic share: its settings, and its files as one stream."""

from base64 import b64decode
from pathlib import Path
from typing import NamedTuple

import click
from msgspec.structs import replace

from edge_sdk.detect.detector import Detector, baseline_in
from edge_sdk.devices.baseline import Baseline
from edge_sdk.devices.stored import decode_baseline
from edge_sdk.errors import InputError
from edge_sdk.flows import Announcement, Batch, Feed
from edge_sdk.flows.batches import concatenate
from edge_sdk.flows.flow_file import source_name
from edge_sdk.flows.reader import as_streams
from edge_sdk.incidents.devices import as_network, read_leases
from edge_sdk.incidents.site import LoadedSite
from edge_sdk.incidents.triage import Triage, TriageContext
from edge_sdk.service.control_client import ask
from edge_sdk.service.gateway_settings import GatewaySettings, load_settings
from edge_sdk.storage import read_text
from edge_sdk.text import printable

MAX_FLOWS = 5_000_000


class SiteSetup(NamedTuple):
    settings: GatewaySettings
    site: LoadedSite
    leases: dict[str, str]

    def configure(self, baseline: Baseline) -> Baseline:
        self.site.configure(baseline, self.leases)
        return baseline

    def baseline_for(self, detector: Detector) -> Baseline:
        """The one in its bundle, or else an empty one."""
        period_s = self.settings.learning.period_s
        return baseline_in(detector.scorer.model) or Baseline(period_s=period_s)

    def gateway_baseline(self) -> Baseline:
        """A copy of the running gateway's."""
        reply = ask(self.settings.socket_path, "baseline")
        return self.configure(decode_baseline(b64decode(reply["baseline"])))

    def triage(self) -> Triage:
        explanations, most = self.settings.limits.explanations, self.settings.limits.open_incidents
        triage = Triage(self.settings, site=self.site, explanations=explanations, most_open=most)
        triage.use(TriageContext(self.settings, leases=self.leases))
        return triage

    def read_runs(self, files: tuple[str, ...]) -> tuple[list[Batch], list[Announcement]]:
        """Each file's flows as one batch, and what the devices announced."""
        said: list[Announcement] = []
        feed = Feed(on_announcement=said.append, payloads=self.settings.payloads)
        runs, count = [], 0
        for file in as_streams(files):
            batches = []
            for batch in feed.read(file):
                batches.append(batch)
                count += len(batch["ts"])
                if max(count, len(said)) > MAX_FLOWS:
                    limit = f"learning takes {MAX_FLOWS:,} flows at most: give fewer"
                    raise InputError(f"{source_name(file)}: {limit}")
            if batches:
                runs.append(concatenate(batches, fill_missing=True))
        return runs, said


def load_site(path: Path | None, home_networks: tuple[str, ...], headers_only: bool) -> SiteSetup:
    """What was left out of the site's files is printed."""
    settings = load_settings(path) if path else GatewaySettings()
    settings = replace(settings, payloads=settings.payloads and not headers_only)
    if networks := tuple(" ".join(home_networks).replace(",", " ").split()):
        if wrong := [each for each in networks if not as_network(each)]:
            raise InputError(f"--home-networks: {wrong[0]!r} is not an IP network")
        settings = replace(settings, home_networks=networks)
    site = LoadedSite(settings)
    for problem in site.problems:
        click.echo(f"fedward: {printable(problem)}", err=True)
    leases = read_leases(read_text(settings.leases)) if settings.leases else {}
    return SiteSetup(settings, site, leases)
