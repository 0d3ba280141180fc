"""Scoring Dask arrays, block by block. Dask is imported only when one is met."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from cohercast._checks import Floats
from cohercast.predictability.jobs import is_lazy

Rows = Callable[..., Floats]


def in_whole_windows(arrays: list[Any], axis: int) -> list[Any]:
    """Dask arrays that are not cut along time. Their blocks follow the first lazy array's."""
    import dask.array as da

    leader = next(values for values in arrays if is_lazy(values))
    if leader.numblocks[axis] > 1:
        leader = leader.rechunk({i: -1 if i == axis else "auto" for i in range(leader.ndim)})
    chunks = tuple(-1 if i == axis else sizes for i, sizes in enumerate(leader.chunks))
    return [values.rechunk(chunks) if is_lazy(values) else da.from_array(values, chunks) for values in arrays]


def map_instances(rows_of: Rows, arrays: list[Any], axis: int, rows: int, arguments: tuple[Any, ...]) -> Any:
    pairs: list[Any] = []
    for number, values in enumerate(in_whole_windows(arrays, axis)):
        pairs += [values, tuple(f"time {number}" if i == axis else str(i) for i in range(values.ndim))]
    out = ("rows", *(str(i) for i in range(arrays[0].ndim) if i != axis))
    return _blockwise(rows_of, out, pairs, rows, arguments)


def map_origins(
    rows_of: Rows, arrays: list[Any], horizon: int, stride: int, rows: int, arguments: tuple[Any, ...]
) -> Any:
    """Each block of origins gets the stretch of the series that its windows cover."""
    import dask.array as da

    series, *forecasts = (da.asarray(values) for values in arrays)
    origins = (len(series) - 2 * horizon) // stride + 1
    if forecasts:
        step = max(forecasts[0].rechunk({1: -1}).chunks[0])
    else:
        step = max(max(series.chunks[0]), 4 * horizon) // stride + 1
    edges = [*range(0, origins, step), origins]
    sizes, others = tuple(int(size) for size in np.diff(edges)), series.chunks[1:]
    stretches = [
        series[first * stride : (last - 1) * stride + 2 * horizon].rechunk({0: -1}) for first, last in pairwise(edges)
    ]
    index = tuple(map(str, range(series.ndim)))
    pairs = [da.concatenate(stretches), index]
    for values in forecasts:
        pairs += [values.rechunk((sizes, -1, *others)), ("0", "time", *index[1:])]
    return _blockwise(rows_of, ("rows", *index), pairs, rows, arguments, adjust_chunks={"0": sizes})


def _blockwise(rows_of: Rows, out: tuple[Any, ...], pairs: list[Any], rows: int, arguments: Any, **options: Any) -> Any:
    import dask.array as da

    return da.blockwise(
        _on_blocks,
        out,
        *pairs,
        new_axes={"rows": rows},
        concatenate=True,
        align_arrays=False,
        meta=np.empty((0,) * len(out)),
        job=_Job(rows_of, arguments),
        **options,
    )


class _Job:
    """Opaque to Dask, which would take a tuple or a dataclass apart."""

    def __init__(self, rows_of: Rows, arguments: tuple[Any, ...]) -> None:
        self.rows_of, self.arguments = rows_of, arguments


def _on_blocks(*blocks: Any, job: _Job) -> Floats:
    return job.rows_of([np.asarray(block) for block in blocks], *job.arguments)
