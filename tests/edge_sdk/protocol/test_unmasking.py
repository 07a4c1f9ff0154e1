"""A coordinator that keeps one gateway's upload, and strips from it every mask that it can."""

import numpy as np
import pytest
from nacl.public import PrivateKey

from edge_sdk.protocol import shamir
from edge_sdk.protocol.envelope import box_between
from edge_sdk.protocol.masking import Vector, pair_seed
from edge_sdk.protocol.messages import AdvertiseKeys, Reveal
from edge_sdk.trust.encoding import decode
from tests.edge_sdk.protocol.fleets import contribution, task
from tests.edge_sdk.protocol.test_dishonest_coordinator import Script


@pytest.mark.parametrize("said_to_survive", [True, False])
def test_the_secret_that_a_round_reveals_leaves_an_upload_masked(said_to_survive):
    it = Script(8).honest_until("mask")
    upload, peers = it.sharers(it.names, it.names)["g00"], it.names[2:]
    own = it.fleet.members["g00"]._round.client
    secrets = {"seed": own._self_mask_seed, "key": bytes(own._mask_key)}
    survivors = it.names if said_to_survive else peers
    reveals = it.unmask(peers, it.survivors(peers, survivors).values())
    shares = [it.read(reveals[name], Reveal).shares[0] for name in peers]
    revealed = "seed" if said_to_survive else "key"
    assert shamir.Combiner(list(range(2, 8))).combine(shares) == secrets[revealed]

    def share_right(seed=None, key=None):
        vector = Vector(task(8), 8)
        vector.add(box_between(it.me, it.fleet.identities["g00"].certificate).decrypt(upload.body))
        if seed:
            vector.mask(seed, subtract=True)
        for name in it.names[1:] if key else ():
            keys = decode(it.advertisements[name].body, AdvertiseKeys)
            where = keys.announcement, it.groups[name], ("g00", name)
            vector.mask(pair_seed(key, keys.mask_key, *where), subtract=True)
        return np.mean(abs(vector.read(()).update - contribution("g00").update) < 1.5)

    assert share_right(**secrets) == 1
    assert share_right(**{revealed: secrets[revealed]}) < 0.5
    assert share_right(secrets["seed"], bytes(PrivateKey.generate())) < 0.5
