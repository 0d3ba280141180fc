"""Fitted values as forecasting libraries give them, in the one form that reconciling reads."""

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa

from cohercast.evaluation.tally import numbered
from cohercast.frames.columns import CUTOFF, ID, TIME, Frame
from cohercast.frames.roles import NODE

_FOLD, _HORIZON = "fold", "h"


def in_sample(fitted: Frame) -> Frame:
    """One row for each series and time; or for each cutoff too, where a model was fitted anew up to each.

    mlforecast numbers those fits as folds. neuralforecast forecasts its own training data from rolling cutoffs,
    and of several values for one time, that of the shortest horizon is the fitted one.
    """
    times = fitted.times(TIME)
    due = times.stamps[times.coded.codes]
    if CUTOFF in fitted.names:
        cutoffs = fitted.times(CUTOFF)
        ahead = due - cutoffs.stamps[cutoffs.coded.codes]
        if ahead.min() <= 0:
            return fitted
        return _nearest(fitted.derived(fitted.table.drop(CUTOFF)), ahead, ())
    if _HORIZON in fitted.names and _HORIZON not in fitted.value_columns and fitted.column(_HORIZON).dtype.is_numeric():
        fitted = _nearest(fitted, fitted.numbers(_HORIZON), (_FOLD,))
    if _FOLD not in fitted.names:
        return fitted
    times, folds = fitted.times(TIME), fitted.coded(_FOLD)
    order = np.argsort(times.stamps)
    last = np.zeros(len(folds.distinct), np.intp)
    np.maximum.at(last, folds.codes, np.argsort(order)[times.coded.codes])
    ends = fitted.alike(pa.table({CUTOFF: times.coded.distinct.take(order[last][folds.codes])}))
    table = nw.maybe_reset_index(fitted.table)
    return fitted.derived(table.with_columns(nw.from_native(ends, eager_only=True)[CUTOFF]))


def _nearest(fitted: Frame, ahead: np.ndarray, also: tuple[str, ...]) -> Frame:
    keys = (fitted.coded(name).codes.astype(np.intp) for name in (ID, NODE, TIME, *also) if name in fitted.names)
    cell, count = numbered(*keys)
    if count == len(cell):
        return fitted
    least = np.full(count, ahead.max())
    np.minimum.at(least, cell, ahead)
    return fitted.subset(ahead == least[cell])
