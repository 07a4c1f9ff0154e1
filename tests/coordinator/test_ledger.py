import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from coordinator.store import ledger_audit
from coordinator.store.ledger import Ledger, PolicyEntry, RoundEntry, Weights
from coordinator.store.schema import open_in_memory
from edge_sdk.errors import InputError
from edge_sdk.service import key_files
from edge_sdk.trust.bundle_file import sign_release
from edge_sdk.trust.identity import Authority
from tests.edge_sdk.protocol.fleets import task, wired


@pytest.fixture
def fleet():
    """Eleven entries of every kind, over two epochs."""
    fleet = wired(3)
    fleet.run(task(3))
    fleet.ledger.append(Weights(1, 1, "00"))
    fleet.post(fleet.server.publish(sign_release(fleet.identity, 1, b"bundle"), None, fleet.now))
    fleet.ledger.append(PolicyEntry('paused\nby "night shift"'))
    revocations = fleet.authority.revoke(fleet.identity.certificate)
    fleet.start_coordinator(fleet.authority.enrol("coordinator", "coordinator"))
    fleet.server.revoke(revocations, fleet.now)
    fleet.run(task(3))
    return fleet


def save(fleet, path):
    with closing(sqlite3.connect(path)) as copy:
        fleet.database.backup(copy)
    return path


def exported(fleet, tmp_path):
    return list(ledger_audit.export(save(fleet, tmp_path / "coordinator.db")))


def verify(fleet, tmp_path, lines, *notes):
    path = tmp_path / "ledger.jsonl"
    path.write_bytes(b"".join(lines))
    return ledger_audit.verify(path, fleet.authority.public_key, {Path("icu"): list(notes)})


def test_the_commands_export_and_verify_with_only_the_public_key(fleet, fedward, tmp_path):
    key_files.write(
        tmp_path / "key", key_files.AuthorityKeyFile("wired", fleet.authority.public_key)
    )
    (tmp_path / "state").write_bytes(fleet.stores["g00"].load())
    fedward("ledger", "export", save(fleet, tmp_path / "a b?.db"), "--out", tmp_path / "out")
    result = fedward(
        "ledger", "verify", "out", "--authority", "key", "--checkpoint", "state", cwd=tmp_path
    )
    assert (
        "12 entries (enrolment 5, partners 1, round 2, weights 1, release 1, policy 1, revocation 1"
        in result.stdout
    )


def test_the_first_bad_entry_is_named(fleet, tmp_path):
    lines = exported(fleet, tmp_path)
    for n in range(1, 12):
        before, after = lines[:n], lines[n + 1 :]
        for spoiled in (
            [*before, lines[n].replace(b'"time":"2', b'"time":"1'), *after],
            [*before, *after],
            [*before, lines[n][:50]],
        ):
            with pytest.raises(InputError, match=f"entry {n} is (bad|missing)"):
                verify(fleet, tmp_path, spoiled)


def test_windows_line_ends_and_blank_lines_change_nothing(fleet, tmp_path):
    lines = [b"\xef\xbb\xbf", *(line[:-1] + b"\r\n\r\n" for line in exported(fleet, tmp_path))]
    assert verify(fleet, tmp_path, lines).checkpoint == fleet.ledger.head.note


def test_another_authoritys_ledger_fails_at_its_first_entry(fleet, tmp_path):
    with pytest.raises(InputError, match="entry 1 is bad: coordinator is not certified"):
        verify(fleet, tmp_path, exported(wired(0), tmp_path))


def test_a_round_number_used_twice_is_bad(fleet, tmp_path):
    fleet.ledger.append(RoundEntry(2, 1, "train", "", (), ""))
    with pytest.raises(InputError, match="entry 13 is bad: its number was used before"):
        verify(fleet, tmp_path, exported(fleet, tmp_path))


def test_a_gateways_checkpoint_exposes_a_fork_and_a_missing_end(fleet, tmp_path):
    with closing(sqlite3.connect(save(fleet, tmp_path / "fork.db"))) as database:
        fork = Ledger(database, fleet.identity)
        fork.append(PolicyEntry("what one gateway was shown"))
    with pytest.raises(InputError, match=r"icu: .* vouches for 13 entries and the export has 12"):
        verify(fleet, tmp_path, exported(fleet, tmp_path), fork.head.note)
    fleet.ledger.append(PolicyEntry("what the auditor is shown"))
    with pytest.raises(InputError, match=r"icu: .* two histories"):
        verify(fleet, tmp_path, exported(fleet, tmp_path), fork.head.note)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            "UPDATE ledger SET entry = x'7b7d' WHERE position = 4",
            "does not match its last checkpoint",
        ),
        ("DELETE FROM ledger WHERE position = 4", "does not match its last checkpoint"),
    ],
)
def test_a_coordinator_does_not_start_on_a_damaged_ledger(fleet, damage, message):
    with fleet.database:
        fleet.database.execute(damage)
    with pytest.raises(InputError, match=message):
        Ledger(fleet.database, fleet.identity)


def test_a_failed_transaction_leaves_no_entry():
    with closing(open_in_memory()) as database:
        signer = Authority.create("ward").enrol("coordinator", "coordinator")
        ledger = Ledger(database, signer)
        with pytest.raises(ZeroDivisionError), ledger.transaction(PolicyEntry("never")):
            raise ZeroDivisionError
        ledger.append(PolicyEntry("paused"))
        assert ledger.head.size == 2
        assert Ledger(database, signer).head == ledger.head
