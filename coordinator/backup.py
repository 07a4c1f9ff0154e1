"""Backs up a coordinator to one ZIP file, and restores it. The file holds no private key."""

import shutil
import sqlite3
import time
import zlib
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

from msgspec import DecodeError, Struct, json

from coordinator.pki.enrolment import write_request
from coordinator.settings import CoordinatorSettings, load_settings
from coordinator.store.schema import ledger_size
from edge_sdk.errors import InputError, decode_versioned
from edge_sdk.service import key_files
from edge_sdk.storage import copy_database, lock_folder, open_sqlite, replacing, write_atomically
from edge_sdk.trust.identity import COORDINATOR

_VERSION = 1
_MANIFEST, _DATABASE, _SETTINGS = "backup.json", "coordinator.db", "coordinator.toml"
_MAX_SMALL_FILE_BYTES = 4_000_000


class BackupManifest(Struct, frozen=True):
    """`time` is in seconds since 1970, and `entries` is the ledger's size."""

    version: int
    time: float
    entries: int


def back_up(settings_path: Path, out: Path) -> BackupManifest:
    """Copy one consistent state, whether or not the coordinator runs."""
    settings = load_settings(settings_path)
    small = {_SETTINGS: settings_path, **_small_files(settings)}
    own = settings.database, settings.keys / key_files.PRIVATE_KEY, *small.values()
    if out.resolve() in {path.resolve() for path in own}:
        raise InputError(f"{out}: is one of the coordinator's own files: choose another")
    if not out.parent.is_dir():
        raise InputError(f"{out.parent}: there is no such folder")
    with TemporaryDirectory(dir=out.parent, prefix=".") as folder:
        copy = Path(folder, _DATABASE)
        try:
            with closing(open_sqlite(settings.database, journal=None)) as database:
                copy_database(database, copy)
            manifest = BackupManifest(_VERSION, time.time(), _check_database(copy))
        except sqlite3.Error as error:
            raise InputError(f"{settings.database}: cannot be backed up: {error}") from None
        with (
            replacing(out) as temporary,
            ZipFile(temporary, "w", ZIP_DEFLATED, strict_timestamps=False) as archive,
        ):
            archive.writestr(_MANIFEST, json.encode(manifest))
            for name, path in {_DATABASE: copy, **small}.items():
                if path.exists():
                    archive.write(path, name)
    return manifest


def restore(settings_path: Path, backup: Path, *, replace: bool) -> tuple[BackupManifest, Path]:
    """Restore the files, and make new keys. Returns the path of their request too.

    An existing settings file is kept. With `replace`, an existing database is renamed and
    existing keys are deleted; without, either is refused.
    """
    try:
        with ZipFile(backup) as archive:
            manifest = decode_versioned(
                json.decode, _read(archive, _MANIFEST), BackupManifest, f"{backup}:", _VERSION
            )
            if not settings_path.exists():
                settings_path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(settings_path, _read(archive, _SETTINGS))
            settings = load_settings(settings_path)
            with lock_folder(settings.state, "coordinator"):
                return manifest, _restore(archive, settings, replace=replace)
    except (BadZipFile, zlib.error, EOFError, KeyError, DecodeError, sqlite3.Error) as error:
        raise InputError(f"{backup}: not an intact coordinator's backup: {error}") from None


def missing_files(settings: CoordinatorSettings) -> list[Path]:
    """The absent files that the settings name. A backup holds none of these."""
    broker = settings.broker
    named = [settings.release.trusted, broker.ca_file, broker.cert_file, broker.key_file]
    named.append(settings.web.proxy.secret_file if settings.web.proxy else None)
    for sink in settings.sinks:
        named += [sink.ca_file, sink.cert_file, sink.key_file, sink.token_file]
    return [path for path in named if path and not path.exists()]


def _restore(archive: ZipFile, settings: CoordinatorSettings, *, replace: bool) -> Path:
    database, private_key = settings.database, settings.keys / key_files.PRIVATE_KEY
    if not replace and (present := [path for path in (database, private_key) if path.exists()]):
        raise InputError(
            f"{present[0]}: exists; --replace sets the database aside, and deletes the keys"
        )
    own = [settings.keys / f"{COORDINATOR}.{kind}" for kind in ("certificate", "request")]
    if private_key.exists() and not any(path.exists() for path in own):
        raise InputError(f"{settings.keys}: holds keys that are not a coordinator's")
    names, places = archive.namelist(), _small_files(settings)
    small = {path: _read(archive, name) for name, path in places.items() if name in names}
    with replacing(database) as copy:
        with archive.open(_DATABASE) as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
        _check_database(copy)
        # The keys go first: with them, a restored ledger would look rewritten to the gateways.
        for path in (private_key, *own):
            path.unlink(missing_ok=True)
        aside = f"{database.name}.replaced-{int(time.time())}"
        for suffix in ("", "-wal", "-shm"):
            if (old := database.with_name(database.name + suffix)).exists():
                old.rename(old.with_name(aside + suffix))
    request, _ = write_request(COORDINATOR, settings.keys)
    for path, content in small.items():
        if not path.exists():
            write_atomically(path, content)
    return request


def _small_files(settings: CoordinatorSettings) -> dict[str, Path]:
    return {"token": settings.token_file, key_files.BROKER_CA: settings.keys / key_files.BROKER_CA}


def _read(archive: ZipFile, name: str) -> bytes:
    if archive.getinfo(name).file_size > _MAX_SMALL_FILE_BYTES:
        raise BadZipFile(f"{name} is too large")
    return archive.read(name)


def _check_database(path: Path) -> int:
    """Returns the number of entries in its ledger."""
    with closing(open_sqlite(path, journal=None)) as database:
        if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("the database is damaged")
        return ledger_size(database, "the database")
