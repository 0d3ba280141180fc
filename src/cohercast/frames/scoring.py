"""Scoring a long frame."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from cohercast.evaluation.summary import Summary
from cohercast.frames.columns import Frame
from cohercast.frames.windows import of_long


def score(
    frame: Any,
    series: Any = None,
    models: Sequence[str] | None = None,
    horizon: int | None = None,
    stride: int = 1,
    freq: Any = None,
    **options: Any,
) -> Any:
    """One row for each ``unique_id`` and ``cutoff``, with its predictability and each model's scores.

    Parameters
    ----------
    frame : data frame of ``unique_id``, ``ds``, ``y``, perhaps ``cutoff``, and one column a model
    series : data frame of ``unique_id``, ``ds`` and ``y``, optional
        Where histories are cut from. Without it they come from `frame`, and the earliest are gaps.
    models : list of columns, optional
    horizon, stride : int
        For a frame without cutoffs: the length of each history and future, and the ticks between
        origins.
    freq : str or int, optional
        The step of time, if the times do not show it. `options` go to `cohercast.score`.
    """
    rows = Frame.of(frame, "frame")
    windows = of_long(rows, None if series is None else Frame.of(series, "series"), models, horizon, stride, freq)
    return rows.alike(pa.concat_tables(windows.table(batch) for batch in windows.batches(options, False)))


def summarize(
    frame: Any,
    series: Any = None,
    models: Sequence[str] | None = None,
    horizon: int | None = None,
    stride: int = 1,
    freq: Any = None,
    **options: Any,
) -> Summary:
    """The `Summary` of what `score` gives."""
    windows = of_long(
        Frame.of(frame, "frame"), None if series is None else Frame.of(series, "series"), models, horizon, stride, freq
    )
    summary = Summary()
    for batch in windows.batches(options, True):
        summary.add(batch.scores, batch.differenced, batch.cutoffs)
    return summary
