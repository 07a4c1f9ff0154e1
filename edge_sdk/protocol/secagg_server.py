"""The coordinator's side of one round: gather adverts, form groups, collect their sums."""

from collections.abc import Iterable, Sequence
from random import SystemRandom

from nacl.public import Box

from edge_sdk.protocol.envelope import Envelope, Kind, decrypt
from edge_sdk.protocol.messages import AdvertiseKeys, Announcement, Decline, Stage
from edge_sdk.protocol.secagg_group import Candidate, Outgoing, SecAggGroup
from edge_sdk.protocol.tasks import GroupSum, Task
from edge_sdk.text import one_line
from edge_sdk.trust.encoding import decode, digest
from edge_sdk.trust.identity import Certificate, Identity
from edge_sdk.trust.refusal import RefusedError, require

_WARY_GROUP = 20


def form_groups(candidates: Sequence[Candidate], group_size: int) -> list[list[Candidate]]:
    """Even groups of at most `group_size` that place the most gateways on their own terms."""
    best: list[list[Candidate]] = []
    shuffled = SystemRandom().sample(candidates, len(candidates))
    for least in sorted({each.advert.min_cohort for each in candidates}):
        willing = [each for each in shuffled if each.advert.min_cohort <= least]
        if least > min(group_size, len(willing)):
            continue
        count = -(-len(willing) // group_size)
        if len(willing) // count < least:  # one group fewer, all full, and a few left over
            count -= 1
            willing = willing[: count * group_size]
        if len(willing) > sum(map(len, best)):
            best = [willing[first::count] for first in range(count)]
    return best


class SecAggServer:
    """It takes verified messages and the time, and returns mail. Inviting is the caller's job.

    Attributes:
        awaited: The invited who have neither advertised nor declined, while there is time.
    """

    def __init__(
        self,
        identity: Identity,
        announcement: Announcement,
        task: Task,
        invited: Iterable[str],
        now: float,
        *,
        group_size: int,
        deadline_s: float,
        stage_deadline_s: float,
    ) -> None:
        self._identity, self._announcement, self._task = identity, announcement, task
        self._group_size, self._stage_deadline_s = group_size, stage_deadline_s
        self._began, self._closes_at = now, now + deadline_s
        self._announced = digest("announcement", announcement)
        self.awaited = set(invited)
        self._candidates: dict[str, Candidate] = {}
        self._absent: dict[str, str] = {}
        self._groups: list[SecAggGroup] = []
        self._running: set[SecAggGroup] = set()
        self._group_of: dict[str, SecAggGroup] = {}

    @property
    def finished(self) -> bool:
        return not self.awaited and not self._running

    @property
    def sums(self) -> list[GroupSum]:
        return [group.sum for group in self._groups if group.sum]

    @property
    def left_out(self) -> dict[str, str]:
        """Why each invited gateway is in no sum."""
        candidates = self._candidates.items()
        return self._absent | {name: each.left_out for name, each in candidates if each.left_out}

    def stage_seconds(self, name: str) -> dict[Stage, float]:
        return self._candidates[name].stage_seconds if name in self._candidates else {}

    def receive(
        self, message: Envelope, sender: Certificate, box: Box, now: float
    ) -> list[Outgoing]:
        """Take an answer whose signature and epoch have been checked, or raise `RefusedError`."""
        header, name = message.header, sender.name
        require(header.number == self._announcement.round, "an answer to another round", "stale")
        if header.kind is Kind.DECLINE:
            reason = decode(decrypt(box, message.body), Decline).reason
            return self.drop(name, f"declined: {one_line(reason)}", now)
        if header.kind is not Kind.ADVERT:
            if name not in self._group_of:
                raise RefusedError("stale", "an answer from a gateway in no group")
            group = self._group_of[name]
            return self._note(group, group.receive(message, now))
        require(name in self.awaited, "a repeated, late or uninvited advert", "stale")
        advert = decode(message.body, AdvertiseKeys)
        require(advert.announcement == self._announced, "an advert for another task")
        if advert.revocations > self._announcement.revocations:
            # Its peers would refuse the roster, so it would take its whole group down.
            return self.drop(name, "it holds a later revocation list than the round's", now)
        seconds: dict[Stage, float] = {"advertise": now - self._began}
        self._candidates[name] = Candidate(sender, box, advert, message.wire, seconds)
        self.awaited.remove(name)
        return [] if self.awaited else self._form_groups(now)

    def drop(self, name: str, reason: str, now: float) -> list[Outgoing]:
        """Go on without a gateway."""
        if group := self._group_of.get(name):
            return self._note(group, group.drop(name, reason, now))
        if not self.awaited or not (name in self.awaited or name in self._candidates):
            return []
        self._candidates.pop(name, None)
        self._absent[name] = reason
        self.awaited.discard(name)
        return [] if self.awaited else self._form_groups(now)

    def tick(self, now: float) -> list[Outgoing]:
        if self.awaited and now >= self._closes_at:
            self._absent |= dict.fromkeys(self.awaited, "no answer at the advertise stage")
            self.awaited.clear()
            return self._form_groups(now)
        return [mail for group in self._groups for mail in self._note(group, group.tick(now))]

    def requests(self) -> list[Outgoing]:
        """Every request after the invitations that is still unanswered."""
        return [mail for group in self._groups for mail in group.requests()]

    def _form_groups(self, now: float) -> list[Outgoing]:
        everyone, size = list(self._candidates.values()), self._group_size
        # Small groups are for isolating poisoners. Those who insist on more company keep each
        # other's, and cannot enlarge anyone else's group.
        wary = [each for each in everyone if each.advert.min_cohort > size]
        for members in form_groups(everyone, size) + form_groups(wary, _WARY_GROUP):
            group = SecAggGroup(
                self._identity,
                self._announcement.round,
                self._task,
                members,
                stage_deadline_s=self._stage_deadline_s,
                crowd=len(self._candidates),
            )
            self._groups.append(group)
            self._group_of |= {member.certificate.name: group for member in members}
        for name, candidate in self._candidates.items():
            if name not in self._group_of:
                candidate.left_out = (
                    f"no group of at least {candidate.advert.min_cohort} had room for it:"
                    f" {len(self._candidates)} answered, for groups of up to {self._group_size}"
                )
        self._running = set(self._groups)
        return [mail for group in self._groups for mail in group.start(now)]

    def _note(self, group: SecAggGroup, mail: list[Outgoing]) -> list[Outgoing]:
        if group.finished:
            self._running.discard(group)
        return mail
