from base64 import b64decode
from hashlib import sha256

import pytest

from edge_sdk.errors import ProtocolError
from edge_sdk.trust.identity import Authority
from edge_sdk.trust.merkle import (
    Frontier,
    MerkleTree,
    is_consistent,
    is_included,
    open_checkpoint,
    open_note,
    sign_checkpoint,
    verifier_key,
)

ENTRIES = [bytes([n]) for n in range(19)]
TREE = MerkleTree(ENTRIES)


def root_by_definition(entries):
    """RFC 6962, section 2.1."""
    if len(entries) <= 1:
        return sha256(b"\0" + entries[0] if entries else b"").digest()
    k = max(2**power for power in range(9) if 2**power < len(entries))
    return sha256(
        b"\1" + root_by_definition(entries[:k]) + root_by_definition(entries[k:])
    ).digest()


def spoiled(proof):
    yield (*proof, bytes(32))
    for at in range(len(proof)):
        yield (*proof[:at], bytes(32), *proof[at + 1 :])
        yield (*proof[:at], *proof[at + 1 :])


def test_the_published_root_of_two_leaves():
    # From the test data of github.com/transparency-dev/merkle.
    expected = "fac54203e7cc696cf0dfcb42c92a1d9dbaf70ad9e621f4bd8d98662f00e3c125"
    assert MerkleTree([b"", b"\0"]).root(2).hex() == expected


def test_every_root_follows_the_definition_also_after_a_restart():
    frontier = Frontier()
    for size, entry in enumerate(ENTRIES):
        assert TREE.root(size) == frontier.root == root_by_definition(ENTRIES[:size])
        frontier = Frontier(frontier.size, frontier.peaks)
        frontier.append(entry)


def test_proofs_have_the_shape_of_the_rfcs_seven_leaf_example():
    def nodes(*spans):
        return tuple(root_by_definition(ENTRIES[start:end]) for start, end in spans)

    assert TREE.inclusion_proof(3, 7) == nodes((2, 3), (0, 2), (4, 7))
    assert TREE.consistency_proof(3, 7) == nodes((2, 3), (3, 4), (0, 2), (4, 7))
    assert TREE.consistency_proof(4, 7) == nodes((4, 7))
    assert TREE.consistency_proof(6, 7) == nodes((4, 6), (6, 7), (0, 4))


@pytest.mark.parametrize("size", range(1, 20))
def test_true_proofs_verify_and_no_others(size):
    root = TREE.root(size)
    for index in range(size):
        proof = TREE.inclusion_proof(index, size)
        assert is_included(ENTRIES[index], index, size, root, proof)
        assert not is_included(b"other", index, size, root, proof)
        assert not is_included(ENTRIES[index], index + 1, size, root, proof)
        assert not any(is_included(ENTRIES[index], index, size, root, p) for p in spoiled(proof))
    for old in range(size + 1):
        proof = TREE.consistency_proof(old, size)
        assert is_consistent(old, TREE.root(old), size, root, proof)
        assert not is_consistent(old, bytes(32), size, root, proof)
        assert not any(is_consistent(old, TREE.root(old), size, root, p) for p in spoiled(proof))


def test_the_signed_note_of_the_c2sp_specification():
    key = b64decode("AekyeRrm56hApGFkyQR4ZCbV54Id2LKaANYcrnKv3U2k")[1:]
    note = (
        "This is an example message.\n\n— example.com/foo Uw2QOkn8srV1yJGh2VYRlL1Tnagv1YEq6TfXp"
        "pzi2ONncAlTgK7Ztg1ERYNZXsYjOBH3mFXmRKuwHjG1Yu72IneyaQM=\n"
    )
    assert open_note(note, "example.com/foo", key) == "This is an example message.\n"
    with pytest.raises(ProtocolError, match="does not match"):
        open_note(note.replace("an example", "another"), "example.com/foo", key)


def test_a_checkpoint_opens_only_with_its_owners_key():
    authority = Authority.create("ward")
    keeper, successor = (authority.enrol("coordinator", "coordinator") for _ in range(2))
    signed = sign_checkpoint(keeper, 19, TREE.root(19))
    assert signed.note.startswith("fedward/ward/coordinator/1\n19\n")
    assert verifier_key(keeper.certificate).startswith("fedward/ward/coordinator/1+")
    witnessed = signed.note + "— witness.example AAAAAAAA\n"
    assert open_checkpoint(witnessed, keeper.certificate).root == TREE.root(19)
    with pytest.raises(ProtocolError, match="not signed by"):
        open_checkpoint(signed.note, successor.certificate)
