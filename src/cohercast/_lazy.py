"""A package's public names load on first use, so that a program waits only for the parts that it needs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cohercast._forks import imported


def on_first_use(
    package: dict[str, Any], names: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """`__getattr__` and `__dir__` for the package with these globals. `names` lists what each of its modules gives."""
    homes = {name: module for module, given in names.items() for name in given}

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        return package.setdefault(name, getattr(imported(f"{package['__name__']}.{homes[name]}"), name))

    return load, lambda: sorted({*package, *homes})
