import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.formats.daemons import Daemons

ARCHIVE = Path(__file__).with_name("format-1") / "fleet.tar.xz"
WRITTEN_IN = "/tmp/ward"


@pytest.fixture(scope="session")
def unpack(tmp_path_factory):
    """Makes a new copy of the folder in which the released daemons ran."""

    def copy():
        folder = tmp_path_factory.mktemp("ward")
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(folder, filter="data")
        # A position is stored under the absolute path of its log or sink.
        for path, table, column in [
            *((path, "state", "key") for path in folder.glob("state/*/gateway.db")),
            (folder / "state/coordinator/coordinator.db", "forwarded", "sink"),
            (folder / "resting.db", "forwarded", "sink"),
        ]:
            with closing(sqlite3.connect(path)) as database, database:
                move = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
                database.execute(move, (WRITTEN_IN, str(folder)))
        return folder

    return copy


@pytest.fixture
def ward(unpack):
    return unpack()


@pytest.fixture(scope="session")
def reported(unpack):
    """What the released code itself said about the state that it left."""
    return json.loads((unpack() / "reported.json").read_text())


@pytest.fixture
def fleet(ward, reported):
    """Today's daemons on that folder, a minute after the released ones stopped."""
    with Daemons(ward, now=reported["time"] + 60) as daemons:
        yield daemons
