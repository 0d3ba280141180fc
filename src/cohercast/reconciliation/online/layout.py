"""Where named arrays lie in the kernel's memory. _kernels/online/stage.pxd explains the padding."""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from cohercast._checks import Floats, Integers


class Axis(NamedTuple):
    """`labels` stand at the first places of `width`, except that those from `split` on begin at `second`."""

    labels: Sequence[Hashable]
    width: int
    split: int = 0
    second: int = 0

    @property
    def places(self) -> Integers:
        places: Integers = np.r_[: self.split, self.second : self.second + len(self.labels) - self.split]
        return places

    @property
    def unpadded(self) -> "Axis":
        return Axis(self.labels, len(self.labels))


def numbered(count: int) -> Axis:
    return Axis(range(count), count)


class Field(NamedTuple):
    """An array of the state; with no axes, a scalar."""

    axes: tuple[Axis, ...] = ()
    initial: float | Floats = 0.0
    warm: int | None = None  # a warm start keeps it, times its discount to this power; None starts it afresh
    symmetric: bool = False  # in its last two axes, of which only the lower triangle is stored

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.labels) for axis in self.axes)


def padded(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def packed_start(row: "int | Integers", unit: int) -> "int | Integers":
    """Where a row of a lower triangle starts, each row being padded."""
    blocks, rest = divmod(row, unit)
    return unit * (blocks + 1) * (unit * blocks + 2 * rest) // 2


@lru_cache(maxsize=1)
def _triangle_places(size: int, unit: int) -> Integers:
    row, column = np.ogrid[:size, :size]
    return np.asarray(packed_start(np.maximum(row, column), unit) + np.minimum(row, column))


class Record:
    """Fields laid end to end, those that fill whole vectors first."""

    def __init__(self, fields: Mapping[str, Field], unit: int) -> None:
        self.fields, self._unit, self.offsets, end = fields, unit, {}, 0
        for name in sorted(fields, key=lambda name: prod(self._widths(name)) % unit > 0):
            self.offsets[name], end = end, end + prod(self._widths(name))
        self.size = padded(end, unit)

    def view(self, memory: Floats, name: str) -> Floats:
        """One field with its padding, from records along the last axis."""
        start, widths = self.offsets[name], self._widths(name)
        return memory[..., start : start + prod(widths)].reshape((*memory.shape[:-1], *widths))

    def read(self, memory: Floats, name: str) -> Floats:
        """A copy of one field, without padding."""
        field, values = self.fields[name], self.view(memory, name)
        if field.symmetric:
            return values.take(_triangle_places(field.shape[-1], self._unit), axis=-1)
        return np.array(values[self._index(field)])

    def write(self, memory: Floats, name: str, values: Floats | float) -> None:
        field = self.fields[name]
        index = (..., _triangle_places(field.shape[-1], self._unit)) if field.symmetric else self._index(field)
        self.view(memory, name)[index] = values

    @staticmethod
    def _index(field: Field) -> Any:
        split = [axis.places for axis in field.axes if axis.second != axis.split]  # they come last
        whole = (slice(len(axis.labels)) for axis in field.axes[: len(field.axes) - len(split)])
        return (..., *whole, *np.ix_(*split))

    def _widths(self, name: str) -> tuple[int, ...]:
        field = self.fields[name]
        widths = tuple(axis.width for axis in field.axes)
        return (*widths[:-2], int(packed_start(field.shape[-1], self._unit))) if field.symmetric else widths
