"""Where named arrays lie in the kernel's memory. _kernels/online/stage.pxd explains the padding."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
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
    def runs(self) -> list[tuple[slice, slice]]:
        """Each stretch of the labels, with its places."""
        rest = len(self.labels) - self.split
        both = [(slice(self.split),) * 2, (slice(self.split, None), slice(self.second, self.second + rest))]
        return both if self.second != self.split else [(slice(None), slice(len(self.labels)))]

    @property
    def unpadded(self) -> Axis:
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


def packed_start(row: int | Integers, unit: int) -> int | Integers:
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
        self._widths = {name: self._widths_of(field) for name, field in fields.items()}
        for name, widths in sorted(self._widths.items(), key=lambda item: prod(item[1]) % unit > 0):
            self.offsets[name], end = end, end + prod(widths)
        self.size = padded(end, unit)

    def view(self, memory: Floats, name: str) -> Floats:
        """One field with its padding, from records along the last axis."""
        start, widths = self.offsets[name], self._widths[name]
        return memory[..., start : start + prod(widths)].reshape((*memory.shape[:-1], *widths))

    def read(self, memory: Floats, name: str) -> Floats:
        """A copy of one field, without padding."""
        field, values = self.fields[name], self.view(memory, name)
        if field.symmetric:
            return values.take(_triangle_places(field.shape[-1], self._unit), axis=-1)
        result = np.empty((*memory.shape[:-1], *field.shape))
        for labels, places in self._blocks(field):
            result[labels] = values[places]
        return result

    def write(self, memory: Floats, name: str, values: Floats | float) -> None:
        field, target = self.fields[name], self.view(memory, name)
        if field.symmetric:
            target[..., _triangle_places(field.shape[-1], self._unit)] = values
            return
        for labels, places in self._blocks(field):
            target[places] = np.broadcast_to(values, (*memory.shape[:-1], *field.shape))[labels]

    @staticmethod
    def _blocks(field: Field) -> Iterator[tuple[Any, Any]]:
        for runs in product(*(axis.runs for axis in field.axes)):
            yield (..., *(labels for labels, _ in runs)), (..., *(places for _, places in runs))

    def _widths_of(self, field: Field) -> tuple[int, ...]:
        widths = tuple(axis.width for axis in field.axes)
        return (*widths[:-2], int(packed_start(field.shape[-1], self._unit))) if field.symmetric else widths
