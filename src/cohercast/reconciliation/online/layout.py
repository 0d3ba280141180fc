"""Where each part of a model's state lies in the kernel's memory. _kernels/tick_types.pxd explains the terms."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from cohercast._checks import Floats, Integers

COUNTERS = 14
MINT_DATA_WEIGHT = 0  # among the counters
SLOT_SCALARS = 4


class Field(NamedTuple):
    """Rows of `width` doubles, of which `used` are not padding."""

    rows: tuple[int, ...]
    width: int
    used: int
    columns: Callable[[], Integers]  # the positions of those, formed only when needed


def square_of(nodes: Field) -> Field:
    return Field(
        (), nodes.width**2, nodes.used**2, lambda: np.add.outer(nodes.columns() * nodes.width, nodes.columns()).ravel()
    )


class Padding(NamedTuple):
    """Shapes whose rows are padded to a multiple of `unit`."""

    unit: int

    def padded(self, count: int) -> int:
        return -(-count // self.unit) * self.unit

    def packed_start(self, row: int) -> int:
        """Where a row of a packed lower triangle starts."""
        blocks, rest = divmod(row, self.unit)
        return self.unit * (blocks + 1) * (self.unit * blocks + 2 * rest) // 2

    def columns(self, matrix: Floats) -> Floats:
        result = np.zeros((len(matrix), self.padded(matrix.shape[1])))
        result[:, : matrix.shape[1]] = matrix
        return result

    def plain(self, count: int, *rows: int) -> Field:
        return Field(rows, self.padded(count), count, lambda: np.arange(count))

    def two_parts(self, first: int, second: int, *rows: int) -> Field:
        start = self.padded(first)
        return Field(rows, start + self.padded(second), first + second, lambda: np.r_[:first, start : start + second])

    def triangle(self, size: int, *rows: int) -> Field:
        def columns() -> Integers:
            return np.concatenate([self.packed_start(i) + np.arange(i + 1) for i in range(size)])

        return Field(rows, self.packed_start(size), size * (size + 1) // 2, columns)


class Record:
    """Fields laid end to end. A field given as None takes no room."""

    def __init__(self, **fields: Field | None) -> None:
        self.fields = {name: field for name, field in fields.items() if field is not None}
        self.offsets: dict[str, int] = {}
        self.size = 0
        for name, field in fields.items():
            self.offsets[name] = self.size
            self.size += 0 if field is None else prod(field.rows) * field.width

    def shape(self, name: str) -> tuple[int, ...]:
        return (*self.fields[name].rows, self.fields[name].used)

    def read(self, memory: Floats, name: str) -> Floats:
        """A copy of one field without its padding, from records along the last axis."""
        return self._view(memory, name).take(self.fields[name].columns(), axis=-1)

    def write(self, memory: Floats, name: str, values: Floats) -> None:
        self._view(memory, name)[..., self.fields[name].columns()] = values

    def _view(self, memory: Floats, name: str) -> Floats:
        field, start = self.fields[name], self.offsets[name]
        block = memory[..., start : start + prod(field.rows) * field.width]
        return block.reshape(*memory.shape[:-1], *field.rows, field.width)
