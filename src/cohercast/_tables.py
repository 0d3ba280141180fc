"""Results as data frames and as text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from cohercast._checks import one_of


def optional(module: str, extra: str) -> ModuleType:
    """Import a module that only an extra installs."""
    try:
        return import_module(module)
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            f"this needs {module.partition('.')[0]}: install cohercast with the '{extra}' extra, "
            f'as in pip install ".[{extra}]"'
        ) from None


def frame_of(columns: Mapping[str, Any], backend: str) -> Any:
    """A pandas, Polars or Arrow table of flattened arrays."""
    import narwhals.stable.v2 as nw

    library = optional(one_of("backend", backend, ("pandas", "polars", "pyarrow")), "frames")
    flat = {name: np.ravel(values) for name, values in columns.items()}
    return nw.from_dict(flat, backend=library).to_native()


def cell(value: object) -> str:
    if isinstance(value, float | np.floating):
        return "-" if np.isnan(value) else f"{value:,.0f}" if 1e4 <= abs(float(value)) < 1e9 else f"{value:.4g}"
    return "".join(c if c.isprintable() else " " for c in str(value))


@dataclass(frozen=True, repr=False)
class Table:
    """A small result with named columns: ``table["name"]`` is an array, and printing shows all of it."""

    columns: Mapping[str, Any]

    @classmethod
    def from_rows(cls, rows: Sequence[Mapping[str, Any]], names: Sequence[str] = ()) -> Table:
        return cls({name: [row[name] for row in rows] for name in (names or (rows[0] if rows else ()))})

    def __getitem__(self, name: str) -> Any:
        return np.asarray(self.columns[name])

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def rows(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*self.columns.values(), strict=True)]

    def to_frame(self, backend: str = "pandas") -> Any:
        return frame_of(self.columns, backend)

    def __repr__(self) -> str:
        padded = []
        for name, values in self.columns.items():
            cells = [cell(name), *map(cell, values)]
            align = str.ljust if len(values) and isinstance(values[0], str) else str.rjust
            width = max(map(len, cells))
            padded.append([align(text, width) for text in cells])
        return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))
