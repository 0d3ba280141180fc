"""Public series with simple out-of-sample base forecasts, for accuracy checks."""

from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

import cohercast as cc
from cohercast.demo import autoregression, block_forecasts

YEAR = 8760


class Case(NamedTuple):
    hierarchy: cc.Hierarchy
    base: np.ndarray
    observed: np.ndarray
    outcome: np.ndarray
    horizon: int = 1
    skip: int = 720  # ticks of warm-up

    def run(self, **settings):
        return cc.OnlineReconciler(self.hierarchy, self.horizon, **settings).run(self.base, self.observed)


def numbers(path):
    return pd.read_csv(path, index_col=0).to_numpy(float)


def temporal_case(series, orders=(24, 12, 6, 1)):
    day = cc.Hierarchy.temporal(orders)
    return Case(day, *block_forecasts(series, day, YEAR))


def zones_case(load, horizon, train=YEAR):
    """Zones in three groups under a total, with an autoregression for each node."""
    zone = np.arange(load.shape[1])
    h = cc.Hierarchy.from_keys({"group": 3 * zone // len(zone), "zone": zone}, [["group"], ["group", "zone"]])
    nodes, now = h.aggregate(load), np.arange(169, len(load) - horizon)
    known = [0, *(lag - horizon for lag in (2, 3, 24, 25, 48, 168, 169) if lag > horizon)]
    base = [
        autoregression([y[now - back] for back in known], now, 24, y[now + horizon], train - horizon) for y in nodes.T
    ]
    return Case(h, np.transpose(base)[train:].copy(), load[now[train:]], nodes[now[train:] + horizon], horizon)


def seasonal_smoothing(values, alpha, gamma):
    """One-step forecasts from an additive level and monthly season, started on the first two years."""
    level = values[:24].mean(axis=0)
    season, forecasts = (values[:12] + values[12:24]) / 2 - level, []
    for month, value in enumerate(values):
        forecasts.append(level + season[month % 12])
        level = level + alpha * (value - forecasts[-1])
        season[month % 12] += gamma * (value - forecasts[-1])
    return np.array(forecasts)


def tourism_case(data, train=72):
    agg, values = numbers(data / "tourism_aggregation.csv"), numbers(data / "tourism_monthly.csv")
    sizes = np.r_[agg.sum(axis=1), np.ones(agg.shape[1])]
    h = cc.Hierarchy.from_matrix(agg, levels=np.searchsorted([2, 5, 30, 300], sizes, side="right"))
    tried = np.array(
        [seasonal_smoothing(values, *pair) for pair in product((0.01, 0.05, 0.1, 0.2, 0.4), (0.02, 0.1, 0.2, 0.3))]
    )
    best = np.linalg.norm((tried - values)[:, 24:train], axis=1).argmin(axis=0)
    base = np.take_along_axis(tried, best[None, None], axis=0)[0]
    return Case(h, base[train:], values[train - 1 : -1, len(agg) :], values[train:], skip=24)


def _zones(data):
    return numbers(data / "load_new_england_zones.csv")


def _heat(data):
    return numbers(data / "heat_sonderborg.csv")[:, 0]


CASES = {
    "heat": lambda data: temporal_case(_heat(data)[: 2 * YEAR]),
    "zones, 1 h": lambda data: zones_case(_zones(data)[: 2 * YEAR], 1),
    "zones, 24 h": lambda data: zones_case(_zones(data)[: 2 * YEAR], 24),
    "tourism": tourism_case,
}
MORE_CASES = {
    "heat, later years": lambda data: temporal_case(_heat(data)[2 * YEAR :]),
    "heat, 36 aggregates": lambda data: temporal_case(_heat(data)[YEAR : 3 * YEAR], (24, 12, 8, 6, 4, 3, 2, 1)),
    "one zone's day": lambda data: temporal_case(_zones(data)[2 * YEAR : 4 * YEAR, 3]),
    "zones, 6 h, later years": lambda data: zones_case(_zones(data)[2 * YEAR : 4 * YEAR], 6),
    "transformer loads, 12 h": lambda data: zones_case(numbers(data / "ETTh1.csv")[:, :6], 12),
    "oil temperature": lambda data: temporal_case(numbers(data / "ETTh1.csv")[:, 6], (24, 6, 1)),
}
