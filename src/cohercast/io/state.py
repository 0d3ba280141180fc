"""A state file that scheduled runs share."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cohercast.frames.live import Reconciler


@contextmanager
def resumed(path: Path | None) -> Iterator[Reconciler | None]:
    """The saved reconciler, if there is one. Holds `path`.lock meanwhile, so that a second copy waits its turn."""
    if path is None:
        yield None
        return
    with Path(f"{path.resolve()}.lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield Reconciler.load(path) if path.exists() else None
