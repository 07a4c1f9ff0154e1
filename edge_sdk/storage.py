"""Files on disk: atomic writes, the folder lock, SQLite and format versions."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkstemp

from edge_sdk.errors import InputError


def write_atomically(path: Path, content: bytes, *, mode: int = 0o600) -> None:
    """After a crash or a power cut, the file holds either its old content or its new."""
    descriptor, draft = mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            Path(draft).chmod(mode)
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
    if os.name == "posix":  # the rename is durable only once the folder is
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class FileStore:
    """A `Store` for `Participant`, in one file whose folder exists."""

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
