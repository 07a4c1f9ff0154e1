"""Runs scripted flows against a site's rules."""

from edge_sdk.devices.baseline import Baseline
from edge_sdk.incidents.rule_check import RuleCheck
from edge_sdk.incidents.site import LoadedSite
from edge_sdk.service.gateway_settings import load_settings
from tests.edge_sdk.devices.feeds import batches


def site_of(folder, toml):
    (folder / "site.toml").write_text(toml)
    return LoadedSite(load_settings(folder / "site.toml"))


def rulings(site, records):
    """For each flow in time order: the rule that it breaks, `maintenance`, or ""."""
    baseline, found = Baseline(period_s=3600), []
    site.configure(baseline, {})
    check = RuleCheck(site, baseline)
    for batch in batches(records, baseline, 4096):
        result = check.check(batch, baseline.assess(batch))
        for broken, window in zip(result.broken, result.maintenance, strict=True):
            rule = site.violations[broken].rule.split('"')[1] if broken >= 0 else ""
            found.append("maintenance" if window else rule)
    return found
