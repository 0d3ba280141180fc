"""Online reconciliation of a long frame in one pass, whole or by group."""

from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa

from cohercast.frames import fleets, hierarchies, output, overrides
from cohercast.frames.columns import TARGET, Frame
from cohercast.frames.live import Reconciler


def reconcile_online(
    frame: Any,
    S_df: Any,
    tags: hierarchies.Tags = None,
    level: Iterable[float] | None = None,
    models: Sequence[str] | None = None,
    horizon: int | None = None,
    by: str | None = None,
    quantiles: Iterable[float] | None = None,
    fitted: Any = None,
    fixed: Any = None,
    **settings: Any,
) -> Any:
    """Add a column ``model/online`` for each model, and ``model/online-lo-80`` and so on for each level.

    This is one update of a new `Reconciler`, which describes the other arguments.

    Parameters
    ----------
    frame : data frame of ``unique_id``, ``ds``, ``cutoff``, ``y`` and one column a model
    S_df, tags : Nixtla's summing matrix and levels; or a `Hierarchy` in place of both
    by : str, optional
        A column that tells independent hierarchies of this shape apart, also in `fitted` and a table of `fixed`.
        With it, `frame` may be a Dask frame, and the result is then lazy.
    """
    lazy, table = hasattr(frame, "map_partitions"), fixed if overrides.is_table(fixed) else None
    if lazy and by is None:
        raise ValueError("a Dask frame is reconciled one group at a time: name the column of groups with by=")
    rows = Frame.of(frame._meta_nonempty if lazy else frame, "frame")
    if fitted is None:
        rows.column(TARGET)  # refuses a frame with nothing to learn from
    chosen = [model for model in rows.models(models) if model != by]
    settings |= {"models": chosen, "horizon": horizon, "fixed": fixed if table is None else None}
    new = Reconciler(hierarchies.hierarchy(S_df, tags), level, quantiles, **settings)
    if by is None:
        return new.update(rows, fitted=fitted, fixed=table)
    added = output.added(new.options.results(chosen), new.options.suffixes)
    past = {} if fitted is None else {label: part for label, part, _ in Frame.of(fitted, "fitted").groups(by)}
    held = {} if table is None else {label: part for label, part, _ in Frame.of(table, "fixed").groups(by)}

    def by_group(rows: Frame) -> Any:
        columns = {name: np.empty(len(rows.table)) for name in added}
        left = np.ones(len(rows.table), bool)
        if not past and not held:
            left = ~fleets.reconcile_alike(rows, by, new, chosen, columns)
        places = np.flatnonzero(left)
        for label, part, members in _in_arrow(rows.subset(left)).groups(by) if len(places) else ():
            part.pandas = None  # its result is read by position
            if past and label not in past:
                raise ValueError(f"fitted has no rows for {by} {label!r}")
            result = nw.from_native(
                copy(new).update(part, fitted=past.get(label), fixed=held.get(label)), eager_only=True
            )
            for name, values in columns.items():
                values[places[members]] = result[name].to_numpy()
        return rows.as_given(rows.with_columns(columns))

    if not lazy:
        return by_group(rows)
    empty = frame._meta.assign(**dict.fromkeys(added, np.zeros(0)))
    return frame.shuffle(on=by).map_partitions(
        lambda part: by_group(Frame(part, "frame")) if len(part) else empty, meta=empty
    )


def _in_arrow(rows: Frame) -> Frame:
    """Small parts of a pandas frame are slow to cut and read. Arrow takes only text as columns' names."""
    if rows.pandas is None or not all(isinstance(name, str) for name in rows.names):
        return rows
    return rows.derived(nw.from_native(pa.table({name: rows.array(name) for name in rows.names}), eager_only=True))
