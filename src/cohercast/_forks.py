"""A forked child has only the thread that forked, so a lock that another held then is never released."""

import functools
import os
import threading
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar, cast

T_co = TypeVar("T_co", covariant=True)

fork_waits = threading.RLock()  # hold it around anything that takes a lock of its own
os.register_at_fork(before=fork_waits.acquire, after_in_parent=fork_waits.release, after_in_child=fork_waits.release)


@functools.cache
def imported(name: str) -> ModuleType:
    """A module is locked while it is being imported."""
    with fork_waits:
        return import_module(name)


class cached_property(functools.cached_property[T_co]):
    """Without the lock that Python 3.11 shares between all of a class's instances."""

    def __get__(self, instance: Any, owner: Any = None) -> T_co:  # type: ignore[override]
        value = self if instance is None else instance.__dict__.setdefault(self.attrname, self.func(instance))
        return cast(T_co, value)
