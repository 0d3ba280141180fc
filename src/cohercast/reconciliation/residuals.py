"""Base forecasts' past errors, checked and made complete."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cohercast import _kernels
from cohercast._checks import LARGEST_VALUE, Floats, Integers, first_index
from cohercast.hierarchy.core import Hierarchy, by_label


class Residuals(NamedTuple):
    """``rows' rows / divisor`` is the sample covariance, and `variances` its diagonal."""

    rows: Floats
    divisor: int
    variances: Floats
    counts: Floats | None  # of each node's residuals, if there are gaps
    places: Integers | None = None  # of the rows among those given, if there are gaps: empty ones are dropped
    # Where `rows` is only a root of their products: their number, and the (2, nodes, nodes) terms of the intensity.
    pairs: tuple[int, Floats] | None = None
    steps: int = 1  # how far ahead the forecasts were

    def without(self, absent: NDArray[np.bool_]) -> Residuals:
        """As if these nodes had none."""
        kept = ~absent
        counts = np.where(absent, 0.0, 1.0 if self.counts is None else self.counts)
        pairs = None if self.pairs is None else (self.pairs[0], self.pairs[1] * kept * kept[:, None])
        return self._replace(rows=self.rows * kept, variances=self.variances * kept, counts=counts, pairs=pairs)


def place(row: Sequence[Any]) -> str:
    """An index of the axes before the nodes, for errors."""
    return f"row {row[0] if len(row) == 1 else tuple(map(int, row))}, " if row else ""


def refuse_values(name: str, values: Floats, hierarchy: Hierarchy, allow_gaps: bool) -> None:
    if values.size == 0 or np.vdot(values, values) <= LARGEST_VALUE**2:
        return
    bad = np.abs(values) > LARGEST_VALUE if allow_gaps else ~(np.abs(values) <= LARGEST_VALUE)
    if bad.any():
        *row, node = first_index(bad)
        raise ValueError(
            f"{name} holds {values[(*row, node)]} at {place(row)}node {hierarchy.nodes[node]!r}; "
            f"values must be finite and within {LARGEST_VALUE:g} of zero"
        )


def checked_residuals(
    residuals: ArrayLike, hierarchy: Hierarchy, center: bool, optional: NDArray[np.bool_] | bool = False
) -> Residuals:
    """`optional` nodes may have too few residuals; they then get zeros, and a count of 0."""
    rows, nodes = by_label("residuals", residuals, hierarchy.nodes), len(hierarchy.nodes)
    if rows.ndim != 2 or rows.shape[1] != nodes:
        raise ValueError(f"residuals has shape {rows.shape}, but must be (rows, {nodes}): a column for every node")
    fewest = 1 + center
    if len(rows) < fewest:
        raise ValueError(f"there are {len(rows)} rows of residuals, but at least {fewest} are needed")
    # A copy, since results outlive this call and the caller may reuse the array.
    kept, variances, largest = _kernels.variant("linear").copy_residuals(rows, center)
    if largest <= LARGEST_VALUE**2:
        return Residuals(kept, len(rows) - center, variances, None)

    del kept
    refuse_values("residuals", rows, hierarchy, allow_gaps=True)
    known = ~np.isnan(rows)
    counts = known.sum(axis=0, dtype=float)
    if len(short := np.flatnonzero((counts < fewest) & ~(optional & (counts.max() >= fewest)))):
        raise ValueError(
            f"node {hierarchy.nodes[short[0]]!r} has {counts[short[0]]:.0f} residuals, but needs at least {fewest}"
        )
    known &= counts >= fewest
    counts *= counts >= fewest
    used = known.any(axis=1)
    rows, known, divisor = rows[used], known[used], int(used.sum()) - center
    rows[~known] = 0
    if center:
        np.subtract(rows, rows.sum(axis=0) / np.maximum(counts, 1), out=rows, where=known)
    # Zeros in the gaps would shrink a node's variance, and it would be trusted for having less data.
    rows *= np.sqrt(divisor / np.maximum(counts - center, 1))
    return Residuals(rows, divisor, np.einsum("tj,tj->j", rows, rows) / divisor, counts, np.flatnonzero(used))
