"""The one owner of the operator's policy: pause, approval, costs and the referral budget."""

import logging
import threading

from msgspec import json
from msgspec.structs import replace

from coordinator.settings import CoordinatorSettings
from coordinator.store.database import CoordinatorDatabase
from coordinator.store.ledger import PolicyEntry
from coordinator.store.records import Controls
from edge_sdk.detect.costs import Costs
from edge_sdk.protocol.messages import RHO_RANGE, Terms

log = logging.getLogger(__name__)

_DEFAULT_BUDGET = 20


def gateway_costs_at(rho: float) -> Costs:
    """Gateways take only the ratio from a policy, and no ratio under 1."""
    return Costs(miss=max(rho, RHO_RANGE[0]))


class FleetPolicy:
    """Any thread may use it. Each change is committed together with its ledger entry.

    Attributes:
        lock: The policy does not change while this is held.
    """

    def __init__(self, settings: CoordinatorSettings, database: CoordinatorDatabase) -> None:
        self._database, self.lock = database, threading.RLock()
        self._adopt_settings(settings)

    @property
    def controls(self) -> Controls:
        return self._database.get(Controls) or Controls()

    @property
    def budget(self) -> int:
        """How many cases of referrals the whole fleet may put to its analysts per day."""
        budget = self.controls.budget
        return _DEFAULT_BUDGET if budget is None else budget

    @property
    def terms(self) -> Terms | None:
        """What gateways are to follow. None until the operator applies a policy."""
        controls = self.controls
        if controls.budget is None:
            return None
        rho = controls.costs.miss / controls.costs.false_alarm
        return Terms(min(max(rho, RHO_RANGE[0]), RHO_RANGE[1]), controls.budget)

    @property
    def gateway_costs(self) -> Costs:
        """The costs at a gateway that sets none of its own."""
        terms = self.terms
        return gateway_costs_at(terms.rho) if terms else Costs()

    def pause(self, paused: bool, *, by: str = "") -> None:
        self._change("paused" if paused else "resumed", by, paused=paused)

    def require_approval(self, required: bool, *, by: str = "") -> None:
        self._change(f"releases need {'' if required else 'no '}approval", by, approval=required)

    def set_costs_and_budget(self, costs: Costs, budget: int, *, by: str = "") -> None:
        """They apply to the release gate, the review queue and the gateways."""
        change = f"the gate's costs are {json.encode(costs).decode()}"
        self._change(f"{change}; the referral budget is {budget}", by, costs=costs, budget=budget)

    def ask_for_training(self, *, by: str = "") -> None:
        with self.lock:
            count = self.controls.trainings_asked + 1
            self._change("training was asked for", by, trainings_asked=count)

    def _change(self, description: str, by: str = "", /, **fields: object) -> None:
        with self.lock:
            before = self.controls
            if (after := replace(before, **fields)) != before:
                with self._database.change(PolicyEntry(description, by=by)) as changes:
                    changes.set(after)
                if "policy" not in fields:
                    log.info("%s", description)

    def _adopt_settings(self, settings: CoordinatorSettings) -> None:
        """Record in the ledger each setting that has changed since the last start."""
        release, controls = settings.release, self.controls
        sections = {
            "classes": settings.classes,
            "schedule": settings.schedule,
            "training": settings.training,
            "costs": settings.costs,
            "canary": (release.canary_from, release.canary_share, release.canary_hours),
            "approval": release.approval,
            "trusted file": release.trusted and release.trusted.name,
        }
        policy = {name: json.encode(value).decode() for name, value in sections.items()}
        changed = {name: text for name, text in policy.items() if controls.policy.get(name) != text}
        # The settings file and the API can both set these two, and the later change wins.
        approval = release.approval if "approval" in changed else controls.approval
        costs = settings.costs if "costs" in changed else controls.costs
        description = "; ".join(f"{name} = {text}" for name, text in changed.items())
        self._change(f"settings: {description}", policy=policy, approval=approval, costs=costs)
