"""Daily updates of a `frames.Reconciler`, each with a load and a save, in a process of their own to measure its memory.

python -m benches.daily ITEMS DAYS [REACH]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

import cohercast as cc
from benches.synthetic import retail

HORIZONS = 28


def frames(h, today, steps, rng):
    """Forecasts and actual values of slow-moving items, at these steps from today."""
    rates, start = np.random.default_rng(0).gamma(1, 2, len(h.leaves)), np.datetime64("2024-01-01") + today
    node, step = np.indices((len(h.nodes), len(steps))).reshape(2, -1)
    means, values = h.aggregate(rates)[node], h.aggregate(rng.poisson(rates, (len(steps), len(rates))))
    table = {"unique_id": pa.array(h.nodes).take(node), "ds": start + steps[step], "y": values[step, node]}
    return pa.table(table | {"m": means + 0.3 * np.sqrt(means) * rng.normal(size=len(node))}), start


def measure(items, days, reach=None):
    """A warm start fills any window of rows, and the last day is timed."""
    h, rng = retail(items), np.random.default_rng(1)
    with tempfile.TemporaryDirectory() as folder:
        cc.frames.Reconciler(h, level=[80], reach=reach).save(path := Path(folder, "state"))
        for today in range(days):
            forecasts, date = frames(h, today, 1 + np.arange(HORIZONS), rng)
            forecasts = forecasts.drop_columns("y").append_column("cutoff", pa.repeat(date.item(), len(forecasts)))
            past, _ = frames(h, today, -np.arange(1 if today else HORIZONS), rng)
            marks = [time.perf_counter()]
            live = cc.frames.Reconciler.load(path)
            marks.append(time.perf_counter())
            result = live.update(forecasts, past, fitted=None if today else past)
            marks.append(time.perf_counter())
            live.save(path)
            seconds = dict(zip(("load", "update", "save"), np.diff([*marks, time.perf_counter()]), strict=True))
            assert np.isfinite(result["m/online-hi-80"]).all()
            found = {"nodes": len(h.nodes), "reach": live.reach, "file": path.stat().st_size, **seconds}
            del live, result
    # getrusage would give the peak of the process that started this one, if that was higher.
    return found | {"peak": int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024}


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:]))))
