"""A certified gateway can make its own group fail, but a sum that fails a check is never used."""

import pytest

from edge_sdk.protocol.envelope import Envelope, Kind, box_between, seal
from edge_sdk.protocol.messages import Reveal, Shares
from edge_sdk.trust.encoding import decode, encode
from tests.edge_sdk.protocol.fleets import assert_exact, names, partners_of, task, wired


def corrupt(fleet, kind, change, *, boxed):
    """Gateway g00 signs a changed body for this kind of answer."""
    me = fleet.identities["g00"]
    box = box_between(me, fleet.identity.certificate)

    def carry(packet):
        message = Envelope.parse(packet.wire)
        if (packet.sender, message.header.kind) != ("g00", kind):
            return [(0, packet.wire)]
        body = box.encrypt(change(box.decrypt(message.body))) if boxed else change(message.body)
        return [(0, seal(me, message.header, bytes(body)))]

    fleet.carry = carry


def false_shares(body):
    return encode(Reveal(dict.fromkeys(decode(body, Reveal).shares, b"\0" + b"\1" * 32)))


def unopenable_shares(body):
    return encode(Shares({index: box[::-1] for index, box in decode(body, Shares).boxes.items()}))


@pytest.mark.parametrize(
    ("kind", "change", "boxed", "reason"),
    [
        (Kind.MASKED, lambda vector: bytes(len(vector)), True, "the masks do not cancel"),
        (Kind.REVEAL, false_shares, True, "bad shares of the seed"),
        (Kind.SHARES, unopenable_shares, False, "the shares of g00 do not open"),
    ],
)
def test_a_dishonest_gateway_fails_only_its_own_group(kind, change, boxed, reason):
    fleet = wired(6)
    corrupt(fleet, kind, change, boxed=boxed)
    result = fleet.run(task(3), group_size=3)
    (group,) = result.groups
    assert "g00" not in group.members
    assert any(reason in why for why in result.left_out.values())
    assert_exact(group)


@pytest.mark.parametrize(
    ("kind", "change", "boxed", "counter"),
    [
        (Kind.MASKED, lambda vector: vector + bytes(1000), True, "oversized"),
        (Kind.MASKED, lambda body: body[::-1], False, "malformed"),
        (Kind.SHARES, lambda _: encode(Shares({})), False, "forbidden"),
    ],
)
def test_a_malformed_answer_counts_as_a_dropout(kind, change, boxed, counter):
    fleet = wired(12)
    corrupt(fleet, kind, change, boxed=boxed)
    (group,) = fleet.run(task(12)).groups
    assert set(group.members) == set(names(12)) - partners_of(fleet, "g00")
    assert fleet.server.refused[counter] > 0
    assert_exact(group)
