"""A scripted, malicious coordinator that holds the real key, against real gateways."""

from hashlib import sha256

import pytest
from msgspec.structs import replace

from coordinator.fleet.sessions import GatewaySession
from coordinator.fleet.transfers import ChunkedTransfer
from edge_sdk.protocol import shamir
from edge_sdk.protocol.envelope import Envelope, Header, Kind, box_between, seal
from edge_sdk.protocol.masking import seed_hash
from edge_sdk.protocol.messages import (
    AdvertiseKeys,
    CatchUp,
    Confirmations,
    Decline,
    Invitation,
    Reveal,
    Roster,
    RoundDescription,
    Shares,
    Survivors,
)
from edge_sdk.protocol.partners import Partners
from edge_sdk.protocol.secagg_client import survivors_hash
from edge_sdk.trust.encoding import decode, encode
from edge_sdk.trust.identity import Authority
from tests.edge_sdk.protocol.fleets import join, names, task, wired


def partners(*members, offsets=None):
    offsets = offsets or [*[1] * (len(members) - 1), 1 - len(members)]
    return Partners(tuple(zip(members, offsets, strict=True)), members[0])


def in_pairs(members):
    """The first is in a set of three, if their number is odd. With fewer than two, no set."""
    first = 2 + len(members) % 2
    return [partners(*members[:first]), *in_pairs(members[first:])] if len(members) > 1 else []


class Script:
    """Sends any request that a test gives it. Each step returns the answers, by gateway."""

    def __init__(self, count, **settings):
        self.fleet = wired(count, **settings)
        self.me, self.names, self.heard = self.fleet.identity, names(count), []
        self.fleet.carry = lambda packet: self.heard.append(Envelope.parse(packet.wire)) or []
        self.advertisements, self.groups, self.indexes, self.boxes = {}, {}, {}, {}
        self.number = 1

    def _tell(self, name, *wires):
        self.fleet.now += 1
        before = len(self.heard)
        for wire in wires:
            self.fleet.deliver(name, wire)
        return self.heard[-1] if len(self.heard) > before else None

    def ask(self, to, kind, body):
        def request(name):
            header = Header(kind, self.me.epoch, self.number, self.groups[name], self.me.name, name)
            return seal(self.me, header, encode(body))

        return {name: self._tell(name, request(name)) for name in to}

    def invite(self, to, model=b"model"):
        def offer(contact, chunks_follow):
            since = self.fleet.members[contact.certificate.name].state.sync_state.ledger_size
            proof = self.fleet.ledger.proof_between(since, head.size)
            invitation = Invitation(announcement, CatchUp(since, proof), chunks_follow)
            return contact.seal_message(Kind.INVITATION, self.number, b"", invitation)

        head, transfer = (
            self.fleet.ledger.head,
            ChunkedTransfer(self.me, self.number, encode(task(len(self.names), model)), offer),
        )
        announcement = RoundDescription(
            self.me.epoch, self.number, transfer.blob, 1e3, head.note, 0
        )
        for name in to:
            messages = transfer.send(
                GatewaySession(self.fleet.registry, self.fleet.identities[name].certificate)
            )
            self.advertisements[name] = self._tell(name, *(wire for _, wire in messages))

    def entries(self, members):
        return [
            (self.fleet.identities[n].certificate, self.advertisements[n].wire) for n in members
        ]

    def forge(self, identity, like, **changes):
        """An entry for a party whose keys the coordinator holds."""
        original = self.advertisements[like]
        keys = {"share_key": b"\1" * 32, "mask_key": b"\2" * 32} | changes
        body = encode(replace(decode(original.body, AdvertiseKeys), **keys))
        header = replace(original.header, sender=identity.name)
        return identity.certificate, seal(identity, header, body)

    def roster(self, to, entries, sets=None):
        sets = sets or in_pairs(sorted({certificate.name for certificate, _ in entries}))
        roster = Roster(tuple(entries), tuple(sets))
        self.groups |= dict.fromkeys(to, sha256(encode(roster)).digest())
        answers = self.ask(to, Kind.ROSTER, roster)
        for name, answer in answers.items():
            if answer and answer.header.kind is Kind.SHARES:
                self.indexes[name] = [certificate.name for certificate, _ in entries].index(name)
                self.boxes[name] = decode(answer.body, Shares).boxes
        return answers

    def shares_for(self, name, sharers):
        return {self.indexes[s]: self.boxes[s][self.indexes[name]] for s in sharers if s != name}

    def sharers(self, to, sharers):
        return {
            name: self.ask([name], Kind.SHARERS, Shares(self.shares_for(name, sharers)))[name]
            for name in to
        }

    def survivors(self, to, survivors):
        return self.ask(
            to, Kind.SURVIVORS, Survivors(frozenset(self.indexes[n] for n in survivors))
        )

    def unmask(self, to, confirmations):
        return self.ask(to, Kind.CONFIRMATIONS, Confirmations(tuple(c.wire for c in confirmations)))

    def honest_until(self, stage):
        self.invite(self.names)
        if stage != "share":
            self.roster(self.names, self.entries(self.names))
        if stage == "confirm":
            self.sharers(self.names, self.names)
        return self

    def read(self, answer, shape):
        sender = self.fleet.identities[answer.header.sender].certificate
        return decode(box_between(self.me, sender).decrypt(answer.body), shape)

    def assert_refused(self, answers, why):
        for answer in answers.values():
            assert answer.header.kind is Kind.DECLINE
            assert why in self.read(answer, Decline).reason
        assert not any(answer.header.kind is Kind.REVEAL for answer in self.heard)


def test_the_script_can_finish_a_round_when_it_is_honest():
    it = Script(4).honest_until("confirm")
    reveals = it.unmask(it.names, it.survivors(it.names, it.names).values())
    shares = [it.read(reveals[name], Reveal).shares[0] for name in it.names[:3]]
    seed = shamir.Combiner([0, 1, 2]).combine(shares)
    assert seed_hash(seed) == decode(it.advertisements["g00"].body, AdvertiseKeys).seed_hash


def test_a_different_model_for_one_gateway():
    it = Script(4)
    it.invite(["g00"], b"a model that makes its update stand out")
    it.invite(it.names[1:], b"a model that zeroes all other updates")
    it.assert_refused(it.roster(it.names, it.entries(it.names)), "saw another task")


def test_a_second_model_in_one_round():
    it = Script(3).honest_until("share")
    it.invite(["g00"], b"another")
    assert it.advertisements["g00"] is None


@pytest.mark.parametrize(("min_cohort", "roster"), [(3, 1), (3, 2), (5, 4)])
def test_a_short_roster(min_cohort, roster):
    it = Script(5, min_cohort=min_cohort).honest_until("share")
    answers = it.roster(["g00"], it.entries(it.names[:roster]))
    it.assert_refused(answers, f"{roster} gateways in the roster; this one needs {min_cohort}")


def test_a_roster_padded_with_one_gateway_twice():
    it = Script(3).honest_until("share")
    it.assert_refused(it.roster(["g00"], it.entries(["g00", "g01", "g01"])), "repeats a name")


def test_a_roster_without_its_recipient():
    it = Script(4).honest_until("share")
    it.assert_refused(it.roster(["g00"], it.entries(it.names[1:])), "leaves this gateway out")


def test_an_invented_gateway():
    it = Script(3).honest_until("share")
    invented = it.forge(Authority.create("wired").enrol("sybil"), like="g00")
    answers = it.roster(["g00"], [*it.entries(["g00", "g01"]), invented])
    it.assert_refused(answers, "sybil is not certified")


def test_the_coordinator_posing_as_a_gateway():
    it = Script(3).honest_until("share")
    answers = it.roster(["g00"], [it.forge(it.me, like="g00"), *it.entries(["g00", "g01"])])
    it.assert_refused(answers, "coordinator is not a gateway")


def test_a_real_certificate_with_the_coordinators_keys_advertised():
    it = Script(3).honest_until("share")
    _, advertisement = it.forge(Authority.create("wired").enrol("g02"), like="g02")
    entries = [*it.entries(["g00", "g01"]), (it.fleet.identities["g02"].certificate, advertisement)]
    it.assert_refused(it.roster(["g00"], entries), "g02 did not sign")


def test_a_revoked_peer():
    it = Script(3).honest_until("share")
    revocations = it.fleet.authority.revoke(it.fleet.identities["g02"].certificate)
    it.fleet.members["g00"].state.adopt(revocations)
    it.assert_refused(it.roster(["g00"], it.entries(it.names)), "g02 is revoked")


def test_a_revocation_list_withheld_from_one_gateway():
    it = Script(3)
    it.fleet.members["g01"].state.adopt(it.fleet.authority.revoke())
    it.honest_until("share")
    it.assert_refused(it.roster(["g00"], it.entries(it.names)), "a later revocation list")


@pytest.mark.parametrize("top_bit", [0, 128])
def test_an_accomplice_that_copies_a_key(top_bit):
    it = Script(3).honest_until("share")
    key = decode(it.advertisements["g01"].body, AdvertiseKeys).mask_key
    copy = it.forge(
        it.fleet.identities["g02"], "g02", mask_key=key[:31] + bytes([key[31] ^ top_bit])
    )
    it.assert_refused(it.roster(["g00"], [*it.entries(["g00", "g01"]), copy]), "repeats a key")


def test_an_accomplice_with_a_weak_key():
    it = Script(3).honest_until("share")
    weak = it.forge(it.fleet.identities["g02"], "g02", share_key=bytes(32))
    it.assert_refused(it.roster(["g00"], [*it.entries(["g00", "g01"]), weak]), "weak share key")


def test_advertised_keys_from_another_round():
    it = Script(3).honest_until("share")
    old, peer = it.advertisements["g02"], it.fleet.identities["g02"]
    entry = peer.certificate, seal(peer, replace(old.header, number=7), old.body)
    it.assert_refused(it.roster(["g00"], [*it.entries(["g00", "g01"]), entry]), "another round")


def test_different_rosters_for_different_gateways():
    it = Script(5).honest_until("share")
    it.roster(["g00"], it.entries(it.names[:4]))
    it.roster(it.names[1:], it.entries(it.names))
    it.assert_refused(it.sharers(["g00", "g01"], it.names[:4]), "do not open")


def test_a_second_roster_gets_no_second_set_of_shares():
    it = Script(4).honest_until("mask")
    assert it.roster(["g00"], it.entries(it.names[:3])) == {"g00": None}


def test_a_gateways_own_shares_reflected_back():
    it = Script(3).honest_until("mask")
    it.assert_refused(it.ask(["g00"], Kind.SHARERS, Shares(it.boxes["g00"])), "do not open")


def test_too_few_sharers_to_mask_with():
    it = Script(7).honest_until("mask")
    it.assert_refused(it.sharers(["g00"], it.names[:4]), "4 gateways that shared; this one needs 5")


def test_a_second_masked_vector_with_other_peers():
    it = Script(4).honest_until("confirm")
    assert it.sharers(["g00"], it.names[:3]) == {"g00": None}


def test_all_but_the_victim_declared_dropped():
    it = Script(4).honest_until("confirm")
    it.assert_refused(it.survivors(["g00"], ["g00"]), "1 gateways that survived")
    it.assert_refused(it.survivors(["g01"], ["g00", "g02", "g03"]), "leave this gateway out")


def test_a_survivor_that_the_gateway_did_not_mask_with():
    it = Script(4).honest_until("mask")
    it.sharers(["g00"], it.names[:3])
    it.assert_refused(it.survivors(["g00"], it.names), "did not mask with")


def test_a_cohort_lowered_after_the_upload_is_refused_by_the_peers():
    it = Script(7)
    it.fleet.start_gateway("g00", min_cohort=7)
    it.honest_until("confirm")
    it.assert_refused(it.survivors(it.names[1:5], it.names[:5]), "5 survived; one needs 7")


def test_different_survivors_for_different_gateways():
    # Gateways told that g06 survived would reveal its seed, and the others its mask key.
    it = Script(7).honest_until("confirm")
    alive = it.survivors(it.names[3:], it.names)
    dropped = it.survivors(it.names[:3], it.names[:5])
    confirmations = [*list(alive.values())[:2], *dropped.values()]
    it.assert_refused(it.unmask(it.names, confirmations), "confirmed other survivors")


def test_accomplices_that_confirm_both_lists_cannot_make_two_quorums():
    it = Script(7).honest_until("confirm")
    alive = list(it.survivors(it.names[4:], it.names).values())
    dropped = list(it.survivors(it.names[2:4], it.names[:5]).values())
    for name in it.names[:2]:  # ⌊7/3⌋ of them
        header, accomplice = replace(alive[0].header, sender=name), it.fleet.identities[name]
        for signed, indexes in ((alive, range(7)), (dropped, range(5))):
            signed.append(
                Envelope.parse(seal(accomplice, header, survivors_hash(frozenset(indexes))))
            )
    it.assert_refused(it.unmask(it.names[2:4], dropped), "4 gateways that confirmed")
    assert it.unmask(["g04"], alive)["g04"].header.kind is Kind.REVEAL


def test_one_confirmation_counted_three_times():
    it = Script(4).honest_until("confirm")
    confirmations = it.survivors(it.names, it.names)
    it.assert_refused(it.unmask(["g00"], [confirmations["g01"]] * 3), "a repeated confirmation")


def test_an_unmask_request_before_any_confirmation():
    it = Script(3).honest_until("confirm")
    assert it.unmask(["g00"], []) == {"g00": None}


def test_a_second_unmask_request_never_yields_both_shares():
    it = Script(4).honest_until("confirm")
    confirmations = list(it.survivors(it.names, it.names).values())
    rest = it.names[1:]
    assert it.survivors(rest, rest) == dict.fromkeys(rest)
    first = it.unmask(rest, confirmations)
    assert all(len(share) == 33 for share in it.read(first["g01"], Reveal).shares.values())

    assert it.survivors(rest, rest) == dict.fromkeys(rest)
    assert it.unmask(rest, confirmations[1:]) == dict.fromkeys(rest)
    assert it.unmask(rest, confirmations) == first  # a repeat gets the same bytes


def summed_once(count):
    """A fleet that has sent one vector, ready for another round."""
    it = Script(count).honest_until("confirm")
    it.number += 1
    return it


@pytest.mark.parametrize("after", ["nothing", "a restart", "a new epoch"])
def test_asking_twice_with_and_without_a_gateway(after):
    it = summed_once(4)
    if after == "a new epoch":
        it.fleet.start_coordinator(it.fleet.authority.enrol("coordinator", "coordinator"))
        it.me, it.number = it.fleet.identity, 1
    for name in it.names if after != "nothing" else ():
        it.fleet.start_gateway(name)
    it.invite(it.names)
    it.assert_refused(it.roster(it.names[:3], it.entries(it.names[:3])), "other partners")


@pytest.mark.parametrize("offsets", [(1, 1, -2), (1, 1, -3, 1)], ids=["replaces one", "is added"])
def test_a_newcomer_alone_among_old_partners(offsets):
    it = summed_once(3)
    join(it.fleet, "g03")
    members = [*it.names[: len(offsets) - 1], "g03"]
    it.invite(members)
    answers = it.roster(members[:-1], it.entries(members), [partners(*members, offsets=offsets)])
    it.assert_refused(answers, "other partners")


def test_a_member_in_no_set_of_partners():
    it = Script(4).honest_until("share")
    answers = it.roster(it.names, it.entries(it.names), [partners(*it.names[:3])])
    it.assert_refused(answers, "partners are not its members")


@pytest.mark.parametrize("offsets", [(1, 1, 1), (1, -1, 0)])
def test_offsets_that_do_not_cancel_or_leave_one_gateway_out(offsets):
    it = Script(3).honest_until("share")
    forged = tuple(zip(it.names, offsets, strict=True)), "g00"
    it.assert_refused(it.roster(it.names, it.entries(it.names), [forged]), "offsets must be")


@pytest.mark.parametrize(
    ("offsets", "allowed"), [((1, 1, -2), True), ((1, -2, 1), False), ((1, -1), False)]
)
def test_a_revocation_lets_survivors_regroup_only_with_their_own_offsets(offsets, allowed):
    it = summed_once(3)
    join(it.fleet, "g03")
    revocations = it.fleet.authority.revoke(it.fleet.identities["g02"].certificate)
    members = ["g00", "g01", "g03"][: len(offsets)]
    for name in members:
        it.fleet.start_gateway(name, min_cohort=2)
        it.fleet.members[name].state.adopt(revocations)
    it.invite(members)
    answers = it.roster(["g01"], it.entries(members), [partners(*members, offsets=offsets)])
    if allowed:
        assert answers["g01"].header.kind is Kind.SHARES
    else:
        it.assert_refused(answers, "other partners")


def test_one_partner_declared_dropped():
    it = Script(4).honest_until("confirm")
    it.assert_refused(it.survivors(it.names[:3], it.names[:3]), "without all of its partners")


def test_a_vector_is_not_sent_without_a_partners_shares():
    it = Script(4).honest_until("mask")
    it.assert_refused(it.sharers(["g02"], it.names[:3]), "a partner of this gateway did not share")


def test_a_restart_does_not_let_a_round_be_run_twice():
    it = Script(3).honest_until("confirm")
    it.fleet.start_gateway("g00")
    it.invite(["g00"])
    it.assert_refused({"g00": it.advertisements["g00"]}, "restarted")
