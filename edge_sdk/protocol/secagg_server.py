"""The secure-aggregation server: collects a round's keys, forms its groups, and runs them."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from nacl.public import Box

from edge_sdk.protocol.envelope import Envelope, Kind, Outgoing
from edge_sdk.protocol.messages import AdvertiseKeys, Decline, RoundDescription, Stage
from edge_sdk.protocol.partners import Partners
from edge_sdk.protocol.secagg_group import Candidate, SecAggGroup
from edge_sdk.protocol.tasks import GroupSum, Task
from edge_sdk.text import one_line
from edge_sdk.trust.encoding import decode, digest
from edge_sdk.trust.identity import Certificate, Identity
from edge_sdk.trust.refusal import RefusedError, require


class Arrangement(NamedTuple):
    """A round's groups, each of whole sets of partners, and why any other gateway is in none."""

    groups: list[list[Partners]]
    waiting: dict[str, str]


class SecAggServer:
    """Runs one round: it takes verified messages and the time, and returns messages to send.

    The caller sends the invitations.

    Attributes:
        awaited: Invited gateways that have neither advertised nor declined, until the deadline.
        partners: The sets of partners in the round's rosters.
    """

    def __init__(
        self,
        identity: Identity,
        announcement: RoundDescription,
        task: Task,
        invited: Iterable[str],
        now: float,
        *,
        arrange: Callable[[Mapping[str, AdvertiseKeys]], Arrangement],
        deadline_s: float,
        stage_deadline_s: float,
    ) -> None:
        self._identity, self._announcement, self._task = identity, announcement, task
        self._arrange, self._stage_deadline_s = arrange, stage_deadline_s
        self._began, self._closes_at = now, now + deadline_s
        self._announced = digest("announcement", announcement)
        self.awaited = set(invited)
        self.partners: list[Partners] = []
        self._candidates: dict[str, Candidate] = {}
        self._absent: dict[str, str] = {}
        self._never_advertised: set[str] = set()
        self._groups: list[SecAggGroup] = []
        self._group_of: dict[str, SecAggGroup] = {}

    @property
    def finished(self) -> bool:
        return not self.awaited and all(group.finished for group in self._groups)

    @property
    def sums(self) -> list[GroupSum]:
        return [group.sum for group in self._groups if group.sum]

    @property
    def left_out(self) -> dict[str, str]:
        """Why each invited gateway is in no sum."""
        candidates = self._candidates.items()
        return self._absent | {name: each.left_out for name, each in candidates if each.left_out}

    @property
    def timed_out(self) -> set[str]:
        """The gateways that are left out because they missed a deadline."""
        late = {name for name, each in self._candidates.items() if each.timed_out and each.left_out}
        return self._never_advertised | late

    def stage_seconds(self, name: str) -> dict[Stage, float]:
        return self._candidates[name].stage_seconds if name in self._candidates else {}

    def receive(
        self, message: Envelope, sender: Certificate, box: Box, now: float
    ) -> list[Outgoing]:
        """Take an answer whose signature and epoch have been checked, or raise `RefusedError`."""
        header, name = message.header, sender.name
        require(header.number == self._announcement.round, "an answer to another round", "stale")
        if header.kind is Kind.DECLINE:
            reason = message.read(box, Decline).reason
            return self.drop(name, f"declined: {one_line(reason)}", now)
        if header.kind is not Kind.ADVERTISE_KEYS:
            if name not in self._group_of:
                raise RefusedError("stale", "an answer from a gateway in no group")
            return self._group_of[name].receive(message, now)
        require(name in self.awaited, "a repeated, late or uninvited advertisement", "stale")
        keys = decode(message.body, AdvertiseKeys)
        require(keys.announcement == self._announced, "keys advertised for another task")
        if keys.revocations > self._announcement.revocations:
            # Its peers would refuse the roster, and the whole group would fail.
            return self.drop(name, "it holds a later revocation list than the round's", now)
        seconds: dict[Stage, float] = {"advertise": now - self._began}
        self._candidates[name] = Candidate(sender, box, keys, message.wire, seconds)
        self.awaited.remove(name)
        return [] if self.awaited else self._form_groups(now)

    def drop(self, name: str, reason: str, now: float) -> list[Outgoing]:
        """Continue without a gateway."""
        if group := self._group_of.get(name):
            return group.drop(name, reason, now)
        if not self.awaited or not (name in self.awaited or name in self._candidates):
            return []
        self._candidates.pop(name, None)
        self._absent[name] = reason
        self.awaited.discard(name)
        return [] if self.awaited else self._form_groups(now)

    def tick(self, now: float) -> list[Outgoing]:
        if self.awaited and now >= self._closes_at:
            self._absent |= dict.fromkeys(self.awaited, "no answer at the advertise stage")
            self._never_advertised = set(self.awaited)
            self.awaited.clear()
            return self._form_groups(now)
        return [message for group in self._groups for message in group.tick(now)]

    def requests(self) -> list[Outgoing]:
        """Every request after the invitations that is still unanswered."""
        return [message for group in self._groups for message in group.requests()]

    def _form_groups(self, now: float) -> list[Outgoing]:
        groups, waiting = self._arrange({name: it.keys for name, it in self._candidates.items()})
        for partners in groups:
            self.partners += partners
            members = [self._candidates[name] for each in partners for name in each.names]
            group = SecAggGroup(
                self._identity,
                self._announcement.round,
                self._task,
                members,
                partners,
                stage_deadline_s=self._stage_deadline_s,
                recipients=len(self._candidates),
            )
            self._groups.append(group)
            self._group_of |= {member.certificate.name: group for member in members}
        for name, reason in waiting.items():
            self._candidates[name].left_out = reason
        return [message for group in self._groups for message in group.start(now)]
