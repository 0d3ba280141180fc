"""What only pandas has: keys and times in an index, periods, and columns of sparse values or of any objects."""

import re
from typing import Any

import numpy as np
import pandas as pd

from cohercast.frames import keyed
from cohercast.frames.roles import CUTOFF, ID, TIME


class PlainFrame:
    """A pandas frame as `table`, which has plain columns, and the way back for results.

    Attributes
    ----------
    keys, nodes : list
        The levels of an index like sktime's that name a series, and their combinations that occur.
    """

    def __init__(self, frame: Any) -> None:
        frame = frame.to_frame() if isinstance(frame, pd.Series) else frame
        if any(isinstance(name, tuple) for name in frame.columns):
            frame = frame.set_axis([_flat(name) for name in frame.columns], axis=1)
        self.keys: list[Any] = []
        self.nodes: list[keyed.Keys] = []
        self._given_levels, self._levels = list(frame.index.names), _levels(frame)
        if self._levels:
            frame = frame.rename_axis(self._levels).reset_index()
        if self._levels and ID not in frame.columns:
            self.keys = [name for name in self._levels if name not in (TIME, CUTOFF)]
        if self.keys:
            codes, distinct = pd.MultiIndex.from_frame(frame[self.keys]).factorize()
            self.nodes = list(distinct)
            frame[ID] = np.array(keyed.node_names(self.keys, self.nodes), object)[codes]
        self._periods: dict[Any, Any] = {}
        changed = {}
        for name, dtype in frame.dtypes.items():
            if isinstance(getattr(getattr(dtype, "categories", None), "dtype", dtype), pd.PeriodDtype):
                periods = pd.PeriodIndex(np.asarray(frame[name]) if dtype == "category" else frame[name])
                changed[name], self._periods[name] = periods.to_timestamp(), periods.freq
            elif isinstance(dtype, pd.SparseDtype) and TIME in frame.columns:  # a summing matrix stays sparse
                changed[name] = frame[name].sparse.to_dense()
            elif dtype == np.dtype(object):
                changed[name] = frame[name].infer_objects()
        self.table = frame.copy(deep=False) if changed else frame
        for name, column in changed.items():
            self.table[name] = column

    def restored(self, result: Any) -> Any:
        """With periods and an index where the caller's frame had them."""
        if not self._periods and not self._levels:
            return result
        result = result.copy(deep=False)
        for name in result.columns.intersection([*self._periods, CUTOFF]):
            if freq := self._periods.get(name, None if CUTOFF in self.table else self._periods.get(TIME)):
                result[name] = result[name].dt.to_period(freq)
        if not self._levels:
            return result
        if not set(self._levels) <= set(result.columns):
            return result.set_index([ID, TIME]) if TIME in self._levels and TIME in result else result
        if self.keys:
            if (added := result[self.keys[0]].isna().to_numpy()).any():
                self._fill_keys(result, added)
            result = result.drop(columns=ID)
        return result.set_index(self._levels).rename_axis(self._given_levels)

    def _fill_keys(self, result: Any, added: Any) -> None:
        """Of the rows that were added for nodes which the frame lacks."""
        names = np.asarray(result[ID], object)
        known = dict(zip(keyed.node_names(self.keys, self.nodes), self.nodes, strict=True))
        for name in set(names[added]) - set(known):
            known[name] = self._keys_of(name)
        for i, key in enumerate(self.keys):
            result[key] = pd.Series([known[name][i] for name in names], result.index, object)

    def _keys_of(self, name: str) -> keyed.Keys:
        parts = [] if name == "total" else [re.sub(r"\\(.)", r"\1", p) for p in re.findall(r"(?:\\.|[^/])+", name)]
        keys = [keyed.MARKS[0]] * len(self.keys)
        for i, (column, part) in enumerate(zip(self.keys, parts, strict=False)):
            keys[i] = part.removeprefix(f"{column}=")
        return tuple(keys)


def _levels(frame: Any) -> list[Any]:
    """The columns that the index becomes; none if it says nothing that the columns lack."""
    names, index = list(frame.index.names), frame.index
    if TIME not in frame.columns and TIME not in names:
        last = index.levels[-1] if len(names) > 1 else index
        if isinstance(last, pd.DatetimeIndex | pd.PeriodIndex) or (len(names) > 1 and last.dtype.kind in "iu"):
            names[-1] = TIME if names[-1] not in (ID, CUTOFF) else names[-1]
    lacking = {ID, TIME, CUTOFF}.difference(frame.columns)
    if not lacking.intersection(names) and not (ID in lacking and any(names)):
        return []
    return [f"level_{i}" if name is None or name in frame.columns else name for i, name in enumerate(names)]


def _flat(name: Any) -> Any:
    """sktime's (variable, coverage, side) and (variable, quantile) in Nixtla's spelling."""
    match name:
        case (variable, float(coverage), "lower" | "upper" as side):
            return f"{variable}-{'lo' if side == 'lower' else 'hi'}-{100 * coverage:g}"
        case (variable, float(quantile)):
            return f"{variable}-q-{100 * quantile:g}"
        case tuple():
            return "-".join(str(part) for part in name if part != "")
    return name
