"""Writing a file so that a crash leaves either the old one or the new."""

import fcntl
import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_TAG_BYTES = 6


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path to write; when the block ends well it takes the place of `path`, with its mode."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    _clear_abandoned(target)
    scratch = target.with_name(f".{target.name}.{os.urandom(_TAG_BYTES).hex()}.tmp")
    descriptor = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if target.exists() else 0o666)
    try:
        with suppress(OSError):  # where nothing can be locked, nothing is cleared either
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield scratch
        with suppress(FileNotFoundError, PermissionError):
            os.chown(scratch, -1, target.stat().st_gid)
        with suppress(FileNotFoundError, PermissionError):
            shutil.copymode(target, scratch)
        os.fsync(descriptor)
        scratch.replace(target)
        with suppress(OSError):  # some file systems cannot sync a folder, and the file is in place by now
            _sync(target.parent)
    finally:
        scratch.unlink(missing_ok=True)
        os.close(descriptor)


def _clear_abandoned(target: Path) -> None:
    """A writer locks its scratch file, so one that can be locked was left by a process that was killed."""
    for scratch in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 2 * _TAG_BYTES}.tmp"):
        with suppress(OSError), scratch.open("rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            scratch.unlink()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
