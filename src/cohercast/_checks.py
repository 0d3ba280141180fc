"""Argument checks that every part of the library shares."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Integers = NDArray[np.intp]

LARGEST_VALUE = 1e60  # that is reconciled; as in the tick kernel, where fourth powers must not overflow
DENSE_LIMIT = 2**30  # bytes in any one matrix that grows with the square of the problem

_in_use: dict[int, object] = {}  # by id; a lock in each object would stop it being copied or pickled


def as_real(name: str, values: Any) -> NDArray[Any]:
    """View anything array-like as an array of real numbers, without copying where possible."""
    if type(values) is not np.ndarray:
        if getattr(values, "requires_grad", False):  # a torch tensor in a graph
            values = values.detach()
        if hasattr(values, "bfloat16") and str(values.dtype) == "torch.bfloat16":  # which NumPy lacks
            values = values.float()
        if isinstance(values, np.ma.MaskedArray):
            values = np.where(np.ma.getmaskarray(values), np.nan, values.data)
    try:
        array = np.asarray(values)
        if array.dtype == object:
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of real numbers: {error}") from None
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def as_floats(name: str, values: object) -> Floats:
    """A contiguous, aligned float64 array."""
    array = np.asarray(as_real(name, values), np.float64, order="C")
    return array if array.flags.aligned else array.copy()


def whole_number(name: str, value: object, least: int = 1, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return int(value)


def real_number(name: str, value: object, least: float = 0.0, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, float | Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not (least <= number <= most and math.isfinite(number)):
        bounds = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{name} must be finite and {bounds}, not {value}")
    return number


def one_of(name: str, value: object, choices: Any) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def refuse_dense(what: str, doubles: int, alternative: str, limit: int = DENSE_LIMIT) -> None:
    """Stop before allocating more than the stated limit."""
    if 8 * doubles > limit:
        raise ValueError(
            f"{what} would take {8 * doubles / 2**30:,.1f} GiB, above the limit of {limit / 2**30:g} GiB; {alternative}"
        )


def first_index(mask: NDArray[np.bool_]) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(int(mask.argmax()), mask.shape))


@contextmanager
def one_thread(owner: object, name: str) -> Iterator[None]:
    """Refuse a second thread while `owner` changes, since one of the two changes would be lost."""
    claim = object()
    try:
        if _in_use.setdefault(id(owner), claim) is not claim:
            raise RuntimeError(f"this {name} is in use by another thread; give each thread its own, or a lock")
        yield
    finally:
        if _in_use.get(id(owner)) is claim:
            del _in_use[id(owner)]
