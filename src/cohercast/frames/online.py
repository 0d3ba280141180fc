"""Online reconciliation of a long frame, whole or by group."""

from collections.abc import Iterable, Sequence
from typing import Any

import narwhals as nw
import numpy as np

from cohercast.frames import hierarchies
from cohercast.frames.columns import Frame, interval_levels, interval_quantiles
from cohercast.frames.replay import Replay
from cohercast.hierarchy import Hierarchy


def reconcile_online(
    frame: Any,
    S_df: Any,
    tags: hierarchies.Tags = None,
    level: Iterable[float] | None = None,
    models: Sequence[str] | None = None,
    horizon: int | None = None,
    by: str | None = None,
    **settings: Any,
) -> Any:
    """Add a column ``model/online`` for each model, and ``model/online-lo-80`` and so on for each level.

    Each forecast is reconciled with what had been observed by its cutoff, with separate weights
    for each model and horizon.

    Parameters
    ----------
    frame : data frame of ``unique_id``, ``ds``, ``cutoff``, ``y`` and one column a model
    S_df, tags : Nixtla's summing matrix and levels; or a `Hierarchy` in place of both
    level : list of percentages, optional
    models : list of columns, optional
        By default every numeric column that has no other meaning.
    horizon : int, optional
        For a frame without cutoffs: how many ticks before its time each forecast was made.
    by : str, optional
        A column that tells independent hierarchies of this shape apart. With it, `frame` may be a
        Dask frame, and the result is then lazy. `settings` go to `OnlineReconciler`.
    """
    hierarchy, levels = hierarchies.hierarchy(S_df, tags), interval_levels(level)
    if hasattr(frame, "map_partitions"):
        return _on_partitions(frame, hierarchy, levels, models, horizon, by, settings)
    rows = Frame.of(frame, "frame")
    if by is None:
        return _replayed(rows, hierarchy, levels, models, horizon, settings)
    groups, chosen = rows.coded(by), [model for model in rows.models(models) if model != by]
    order = np.argsort(groups.codes, kind="stable")
    columns = {name: np.empty(len(order)) for name in _added(chosen, levels)}
    for members in np.split(order, np.cumsum(np.bincount(groups.codes))[:-1]):
        part = Frame(rows.table[members].to_native(), f"{rows.source} ({by} {groups.label(members[0])!r})", members)
        result = nw.from_native(_replayed(part, hierarchy, levels, chosen, horizon, settings), eager_only=True)
        for name, values in columns.items():
            values[members] = result[name].to_numpy()
    return rows.with_columns(columns)


def _replayed(
    rows: Frame,
    hierarchy: Hierarchy,
    levels: list[float],
    models: Sequence[str] | None,
    horizon: int | None,
    settings: Any,
) -> Any:
    replay = Replay(rows, hierarchy, models, horizon, None, None, settings)
    replay.run()
    return replay.result(levels)


def _added(models: Sequence[str], levels: list[float]) -> list[str]:
    return [f"{model}/online{suffix}" for model in models for suffix in ("", *interval_quantiles(levels))]


def _on_partitions(
    frame: Any,
    hierarchy: Hierarchy,
    levels: list[float],
    models: Sequence[str] | None,
    horizon: int | None,
    by: str | None,
    settings: Any,
) -> Any:
    if by is None:
        raise ValueError("a Dask frame is reconciled one group at a time: name the column of groups with by=")
    chosen = [model for model in Frame(frame._meta_nonempty, "frame").models(models) if model != by]
    empty = frame._meta.assign(**dict.fromkeys(_added(chosen, levels), np.zeros(0)))

    def of_partition(part: Any) -> Any:
        return reconcile_online(part, hierarchy, None, levels, chosen, horizon, by, **settings) if len(part) else empty

    return frame.shuffle(on=by).map_partitions(of_partition, meta=empty)
