"""Sums of large arrays, made a block at a time: in turn for NumPy, and in parallel for Dask."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise, product
from typing import Any

import numpy as np

from cohercast._checks import Integers
from cohercast.evaluation.sums import Sums
from cohercast.predictability import jobs, lazy

BATCH = 2**14  # instances at a time
Work = Callable[[list[Any], Integers, Integers], Sums]


def total(work: Work, arrays: list[Any], windows: Integers) -> Sums | None:
    """Add up work(blocks, each instance's window, its series) over arrays of (windows, series ..., values)."""
    shape = arrays[0].shape[:-1]
    if not math.prod(shape):
        return None
    series = np.arange(math.prod(shape[1:])).reshape(shape[1:])
    if not any(map(jobs.is_lazy, arrays)):
        step = max(1, BATCH // series.size)
        parts = (slice(first, first + step) for first in range(0, len(windows), step))
        return reduce(operator.add, (_on_block(work, windows[at], series, *(a[at] for a in arrays)) for at in parts))

    from dask.delayed import delayed

    arrays = lazy.in_whole_windows(arrays, len(shape))
    spans = ([slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]))] for sizes in arrays[0].chunks[:-1])
    # Left unoptimised, slices of one array share one read of it.
    pieces = zip(*(values.to_delayed(optimize_graph=False).ravel() for values in arrays), strict=True)
    tasks = [
        delayed(partial(_on_block, work, windows[at[0]], series[at[1:]]))(*blocks)
        for at, blocks in zip(product(*spans), pieces, strict=True)
    ]
    while len(tasks) > 1:  # in a fixed order
        tasks = [delayed(sum)(tasks[i + 1 : i + 8], tasks[i]) for i in range(0, len(tasks), 8)]
    sums: Sums = tasks[0].compute()
    return sums


def _on_block(work: Work, windows: Integers, series: Integers, *blocks: Any) -> Sums:
    return work(list(blocks), np.repeat(windows, series.size), np.tile(series.ravel(), len(windows)))
