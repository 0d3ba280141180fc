"""A forked child has only the thread that forked, so a lock that another held then is never released."""

import functools
import os
import threading
from importlib import import_module
from types import ModuleType

fork_waits = threading.RLock()  # hold it around anything that takes a lock of its own
os.register_at_fork(before=fork_waits.acquire, after_in_parent=fork_waits.release, after_in_child=fork_waits.release)


@functools.cache
def imported(name: str) -> ModuleType:
    """A module is locked while it is being imported."""
    with fork_waits:
        return import_module(name)
