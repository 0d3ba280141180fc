"""Fixed bins of difficulty. Stratum 0 is the hardest, and one past the last holds what has no difficulty."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from cohercast._checks import Floats, Integers, real_number, whole_number
from cohercast.predictability.reference import Errors

MOST_STRATA = 100
REFERENCE, SCP, OWN = "reference", "scp", "own"


def edges_of(strata: int | Iterable[float], difficulty: str) -> list[float]:
    """The inner edges, rising. A count cuts SCP evenly, and any other difficulty d evenly in d / (1 + d)."""
    if isinstance(strata, Iterable):
        edges = sorted({real_number("an edge between strata", edge, -np.inf) for edge in strata})
        whole_number("the number of strata", len(edges) + 1, most=MOST_STRATA)
        return edges
    count = whole_number("strata", strata, most=MOST_STRATA)
    return [s / (count if difficulty == SCP else count - s) for s in range(1, count)]


def stratum_of(values: Floats, edges: Sequence[float], difficulty: str) -> Integers:
    bins = np.searchsorted(edges, values, side="right")
    return np.where(np.isnan(values), len(edges) + 1, bins if difficulty == SCP else len(edges) - bins)


def stratum_names(edges: Sequence[float], difficulty: str) -> list[str]:
    if difficulty == SCP:
        return [f"{low:.2g}-{high:.2g}" for low, high in pairwise([0, *edges, 1])]
    if not edges:
        return ["all"]
    middle = [f"{low:.3g} to {high:.3g}" for low, high in pairwise(edges)]
    return [f"{edges[-1]:.3g} and over", *middle[::-1], f"under {edges[0]:.3g}"]


def relative_difficulty(errors: Errors) -> Floats:
    """The reference error over the future's variance, or over the history's where the future is one value or flat."""
    variance = np.where(errors.variance > 0, errors.variance, errors.history_variance)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.where(errors.reference == 0, 0.0, errors.reference / variance)
