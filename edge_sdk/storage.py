"""Files on disk: small texts, atomic writes, the folder lock, and opening SQLite."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import mkstemp
from typing import TYPE_CHECKING, Literal

from edge_sdk.errors import InputError, check_format

if TYPE_CHECKING:
    import sqlite3

_MAX_FILE_BYTES = 100_000_000  # an authority's record of 100,000 gateways takes half of this


def read_text(path: Path) -> str:
    """A small file's text, in UTF-8 or UTF-16, with either kind of line ending."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(content) > _MAX_FILE_BYTES:
        raise InputError(
            f"{path}: is over {_MAX_FILE_BYTES // 10**6} MB, too large for such a file"
        )
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return content.decode(encoding, "replace").replace("\r\n", "\n")


def write_atomically(path: Path, content: bytes, *, mode: int = 0o600) -> None:
    """After a crash or a power cut, the file holds either its old content or its new."""
    with replacing(path, mode=mode) as temporary:
        temporary.write_bytes(content)


@contextmanager
def replacing(path: Path, *, mode: int = 0o600) -> Iterator[Path]:
    """An empty file to fill, which replaces `path` atomically if the block raises nothing."""
    descriptor, name = mkstemp(dir=path.parent, prefix=f".{path.name}.")
    temporary = Path(name)
    try:
        yield temporary
        temporary.chmod(mode)
        os.fsync(descriptor)
        temporary.replace(path)
    finally:
        os.close(descriptor)
        temporary.unlink(missing_ok=True)
    if os.name == "posix":  # the rename is durable only once the folder is
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class FileStore:
    """A `StateStore` for `Participant`, in one file whose folder exists."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def load(self) -> bytes | None:
        return self._path.read_bytes() if self._path.exists() else None

    def save(self, value: bytes) -> None:
        write_atomically(self._path, value)


@contextmanager
def lock_folder(folder: Path, daemon: str = "gateway") -> Iterator[None]:
    """Raises `InputError` if the folder cannot be made, or another daemon is using it."""
    try:
        folder.mkdir(0o750, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(
            f"{folder}: {error.strerror}: set `state` to a folder that the {daemon} may write to"
        ) from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{folder}: a {daemon} is running here: stop it first") from None
        yield
    finally:
        os.close(descriptor)


def copy_database(database: "sqlite3.Connection", path: Path) -> None:
    """Write one consistent state of a database, which may be in use, as a single file."""
    import sqlite3

    with replacing(path) as temporary, closing(sqlite3.connect(temporary)) as copy:
        database.backup(copy)
        copy.execute("PRAGMA journal_mode = DELETE")


def open_sqlite(
    path: Path,
    *,
    journal: Literal["WAL", "TRUNCATE"] | None,
    schema: str = "",
    version: int = 0,
    migrations: Mapping[int, str] | None = None,
    pragmas: str = "",
    shrinks: bool = False,
    timeout_s: float = 5,
) -> "sqlite3.Connection":
    """A connection for any thread, whose commits survive a power cut. Deleted rows are zeroed.

    Args:
        journal: The journal mode, or None to open an existing file read-only.
        schema: The statements that create a new file's tables. With a schema, an existing
            file's integrity and format `version` are checked before anything is written.
        migrations: For each older format, the statements that bring a file up to `version`.
            The file is first copied to NAME.format-N, as the way back to the older release.
        pragmas: Further settings, applied first.
        shrinks: A new or migrated file gives its free pages back at each commit.

    Raises:
        InputError: The file is from a newer fedward.
        OSError, sqlite3.OperationalError: The file cannot be opened or written.
        sqlite3.DatabaseError: The file is damaged, if the error has exactly this type.
    """
    import sqlite3  # only the daemons need it

    if journal and not path.exists():
        path.touch(0o600)  # it holds incidents, and SQLite would let every user read it
    uri = f"{path.resolve().as_uri()}?mode={'rw' if journal else 'ro'}"
    database = sqlite3.connect(uri, timeout=timeout_s, check_same_thread=False, uri=True)
    try:
        database.executescript(f"PRAGMA secure_delete = ON; {pragmas}")
        stored, scripts = version, {0: schema, **(migrations or {})}
        if schema:
            (stored,) = database.execute("PRAGMA user_version").fetchone()
            if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("the file is damaged")
            check_format(f"{path}:", version if stored in scripts else stored, version)
        if shrinks and stored != version:
            database.execute("PRAGMA auto_vacuum = FULL")
        if journal:
            database.executescript(f"PRAGMA journal_mode = {journal}; PRAGMA synchronous = FULL")
        if schema and stored != version:
            if stored:
                copy_database(database, path.with_name(f"{path.name}.format-{stored}"))
            script = scripts[stored]
            database.executescript(f"BEGIN; {script}; PRAGMA user_version = {version}; COMMIT")
            if stored:
                # Older formats left deleted rows readable. A full disk only postpones their erasure
                # until the pages are reused.
                with suppress(sqlite3.OperationalError):
                    database.execute("VACUUM")
    except BaseException:
        with closing(database):
            raise
    return database
