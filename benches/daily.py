"""Daily updates of a `frames.Reconciler`, each with a load and a save, in a process of their own to measure its memory.

python -m benches.daily ITEMS DAYS [REACH]
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

import cohercast as cc
from benches.synthetic import retail

HORIZONS = 28


def day(h, today, rng):
    """(forecasts, actuals) of slow-moving items, whose rates stay the same from day to day."""
    rates = np.random.default_rng(0).gamma(1, 2, len(h.leaves))
    means, dates = h.aggregate(rates), np.datetime64("2024-01-01") + today + np.arange(HORIZONS + 1)
    node, ahead = np.indices((len(h.nodes), HORIZONS)).reshape(2, -1)
    forecasts = {"unique_id": pa.array(h.nodes).take(node), "ds": dates[ahead + 1], "cutoff": dates[0 * ahead]}
    forecasts["m"] = means[node] + 0.3 * np.sqrt(means[node]) * rng.normal(size=len(node))
    actuals = {"unique_id": h.leaves, "ds": dates[:1].repeat(len(rates)), "y": rng.poisson(rates)}
    return pa.table(forecasts), pa.table(actuals)


def measure(items, days, reach=None):
    h, rng, seconds = retail(items), np.random.default_rng(1), []
    with tempfile.TemporaryDirectory() as folder:
        cc.frames.Reconciler(h, level=[80], reach=reach).save(path := Path(folder, "state"))
        for today in range(days):
            frames, marks = day(h, today, rng), [time.perf_counter()]
            live = cc.frames.Reconciler.load(path)
            marks.append(time.perf_counter())
            result = live.update(*frames)
            marks.append(time.perf_counter())
            live.save(path)
            seconds.append(np.diff([*marks, time.perf_counter()]))
            assert np.isfinite(result["m/online"]).all()
            reach = live.reach
            del live, result
        size = path.stat().st_size
    load, update, save = np.max(seconds, axis=0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "nodes": len(h.nodes),
        "reach": reach,
        "load": load,
        "update": update,
        "save": save,
        "file": size,
        "peak": peak,
    }


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:]))))
