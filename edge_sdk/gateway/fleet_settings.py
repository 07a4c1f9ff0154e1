"""Puts the fleet's settings into force beside the site's own, and says what was declined."""

from edge_sdk.errors import InputError
from edge_sdk.incidents.fleet_rules import KEYS, SettingsOutcome, choose_rules, unpack_rules
from edge_sdk.incidents.site import LoadedSite
from edge_sdk.protocol.messages import SETTINGS_ID_DIGITS
from edge_sdk.service.health import Health
from edge_sdk.text import one_line

ALARM = "fleet settings"


def add_fleet_settings(
    own: LoadedSite, published: tuple[str, bytes] | None, accepted: tuple[str, ...], health: Health
) -> tuple[LoadedSite, SettingsOutcome]:
    """The site with what it takes of them. Whatever they hold, its own rules stay in force."""
    if not published:
        health.clear_alarm(ALARM)
        return own, SettingsOutcome()
    id_ = published[0][:SETTINGS_ID_DIGITS]
    try:
        taken, declined = choose_rules(
            unpack_rules(published[1]), own.rules, own.selectors, accepted
        )
        site = own.with_fleet(taken)
    except Exception as error:  # a stolen coordinator must not stop a gateway, or its next start
        cause = one_line(str(error) if isinstance(error, InputError) else repr(error))
        health.raise_alarm(ALARM, f"the fleet's settings {id_} cannot be used: {cause}")
        return own, SettingsOutcome(id_, {}, dict.fromkeys(KEYS, "all (they cannot be used)"))
    health.clear_alarm(ALARM)
    causes = {
        key: ", ".join(f"{count:,} ({cause})" for cause, count in counts.most_common(3))
        for key, counts in declined.items()
    }
    return site, SettingsOutcome(id_, taken.counts, causes)
