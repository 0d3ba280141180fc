"""Fitted slopes of log time against log size, peak memory, and latency."""

import ctypes
import json
import subprocess
import sys
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numba
import numpy as np
import pytest
from matplotlib.figure import Figure

import cohercast as cc
from benches import soak, synthetic
from benches.synthetic import DAY
from benches.timing import duration, fastest, seconds
from benches.workloads import FIXED, c_step, fleet, noise, replay
from cohercast.embed.reconciler import address

CURVES = {}
PLOT = Path("build/scaling.png")


def by_length(function, length):
    x, y = noise(2, max(8, 2**21 // length), length)
    return partial(function, x, y), len(x) * np.log2(length)


def after_history(ticks):
    r = cc.OnlineReconciler(synthetic.TREE)
    for base, observed, _ in soak.chunks(ticks // soak.CHUNK):
        r.run(base, observed)
    return partial(r.run, *synthetic.stream(synthetic.TREE, 5000)[:2]), 5000


# What is timed: (sizes, the expected slope, size to (call, what its time is divided by)).
LAWS = {
    "score: time per instance / log N, against N": (2 ** np.arange(6, 21), 1, partial(by_length, cc.score)),
    "reference_error: time / log N, against history N": (
        2 ** np.arange(6, 21),
        1,
        partial(by_length, lambda x, y: cc.reference_error(x, y[:, :24])),
    ),
    "score: time against instances": (4 ** np.arange(5, 10), 1, lambda n: (partial(cc.score, *noise(2, n, 96)), 1)),
    "run: time per tick against ticks of history": (10 ** np.arange(5, 9), 0, after_history),
    "run: time per tick against leaves": (
        2 ** np.arange(6, 14),
        1,
        lambda m: (replay(synthetic.random_hierarchy(7, m), 256, **FIXED), 256),
    ),
    "run: time per tick against fleet size": (4 ** np.arange(3, 8), 1, lambda members: (fleet("run", members, 32), 32)),
}


def peak_memory(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


@pytest.mark.parametrize("law", LAWS)
def test_slope(law, timed, report):
    sizes, expected, prepare = LAWS[law]
    sizes, times = sizes if timed else sizes[:2], []
    for size in sizes.tolist():
        call, divisor = prepare(size)
        times.append(fastest(call, 7 if timed else 1) / divisor)
    slope, CURVES[law] = np.polyfit(np.log(sizes), np.log(times), 1)[0], (sizes, np.array(times), expected)
    if timed:
        span = f"{sizes[0]:,} to {sizes[-1]:,}"
        report(
            "Scaling",
            Law=law,
            Sizes=span,
            Slope=f"{slope:.2f}",
            Expected=expected,
            Allocated_at_the_largest=f"{peak_memory(call):.3g} MB",
        )
        assert slope == pytest.approx(expected, abs=0.2)


def test_plot(timed, tmp_path):
    figure = Figure((9, 5.4), layout="constrained")
    panels = figure.subplots(2, 3).ravel()
    for axes, (law, (sizes, times, expected)) in zip(panels, CURVES.items(), strict=False):
        ideal = sizes.astype(float) ** expected
        axes.loglog(sizes, ideal * np.exp(np.log(times / ideal).mean()), color="#bbbbbb")
        axes.loglog(sizes, times, "o", markersize=4)
        work, _, size = law.partition(" against ")
        axes.set_title(work.rstrip(","), fontsize=10)
        axes.set(xlabel=size, ylabel="seconds", ylim=(times.min() / 3, times.max() * 3))
    for axes in panels[len(CURVES) :]:
        axes.remove()
    path = PLOT if timed else tmp_path / PLOT.name
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)
    assert [len(axes.lines) for axes in figure.axes] == [2] * len(CURVES)


def test_latency(timed, report):
    count = 200_000 if timed else 100
    base, observed, _ = synthetic.stream(DAY, count)
    step, clock = c_step(), ctypes.CDLL(None).clock_gettime
    clock.argtypes, monotonic = [ctypes.c_int, ctypes.c_void_p], time.CLOCK_MONOTONIC

    @numba.njit
    def from_c(state, base, observed):
        stamps, out = np.zeros((len(base), 2), np.int64), np.empty(64)
        for t in range(len(base)):
            step(state, base, observed, t, out)
            clock(monotonic, stamps.ctypes.data + 16 * t)
        return stamps[:, 0] * 10**9 + stamps[:, 1], out

    def from_python(r):
        ticks, stamps = list(zip(base, observed, strict=True)), np.ones(count, np.int64)
        for t, (forecasts, newest) in enumerate(ticks):
            r.step(forecasts, newest)
            stamps[t] = time.perf_counter_ns()
        return stamps

    for name, settings in (("fixed", FIXED), ("default", {})):
        r = cc.OnlineReconciler(DAY, **settings)
        for interface, stamps in ((".pxd", from_c(address(r), base, observed)[0]), ("Python", from_python(r))):
            median, tail = np.percentile(np.diff(stamps) * 1e-9, [50, 99.9])
            if timed:
                report(
                    "Latency of one step, 7 x 24",
                    Interface=interface,
                    Settings=name,
                    Median=duration(median),
                    **{"99.9th percentile": duration(tail)},
                )
        whole = cc.OnlineReconciler(DAY, **settings)
        for _ in range(2):
            whole.run(base, observed)
        np.testing.assert_array_equal(r.predict(base[0]).mean, whole.predict(base[0]).mean)


def test_memory(timed, report):
    h = synthetic.retail(3049 if timed else 30)
    base, observed, outcome = synthetic.stream(h, 400 if timed else 30)
    residuals, x = (outcome - base)[:365], noise(200_000 if timed else 100, 96, 7, dtype="float32")
    calls = {
        "mint_shrink, 42,840 nodes, 365 rows": partial(cc.reconcile, base[-28:], h, residuals=residuals),
        "400 online ticks there, window=365, with their results": lambda: cc.OnlineReconciler(h, window=365).run(
            base, observed
        ),
        "score, 1.4 million instances of 96, with 45 MB of results": partial(cc.score, x, x[::-1], axis=1),
        "Summary.update on the same, with a model and 3 bands": partial(
            cc.Summary().update, x, x[::-1], x, axis=1, bands=3
        ),
    }
    for work, call in calls.items():
        peak = peak_memory(call)
        assert peak < (1000 if timed else 20)
        if timed:
            report("Peak memory", Work=work, Allocated=f"{peak:.3g} MB")


@pytest.mark.parametrize(("items", "days"), [(7, 38), (300, 6), (3049, 2)])
def test_daily_updates(items, days, timed, report):
    if not timed and items > 7:
        pytest.skip("the smallest size executes the same code")
    command = [sys.executable, "-m", "benches.daily", str(items), str(days if timed else 2)]
    found = json.loads(subprocess.check_output(command))
    assert found["nodes"] == len(synthetic.retail(items).nodes)
    assert 0 < found["file"] < found["peak"]
    if timed:
        times = {name.title(): duration(found[name]) for name in ("load", "update", "save")}
        sizes = {"State": f"{found['file'] / 1e6:,.0f} MB", "Peak_of_the_process": f"{found['peak'] / 1e6:,.0f} MB"}
        report("Daily updates", Nodes=f"{found['nodes']:,}", Reach=found["reach"], **times, **sizes)


@pytest.mark.parametrize(
    ("work", "arguments"),
    [
        (
            "`import cohercast` and the first `cc.score`",
            ["-c", "import cohercast as cc; cc.score(range(24), range(24))"],
        ),
        ("`cohercast score` on 3,840 rows of CSV", ["-m", "cohercast", "score", "small.csv"]),
    ],
)
def test_start_up(work, arguments, timed, report, tmp_path):
    synthetic.cross_validation(synthetic.TREE, 20, 24, 24)[0].to_csv(tmp_path / "small.csv", index=False)
    call = partial(subprocess.run, [sys.executable, *arguments], cwd=tmp_path, capture_output=True, check=True)
    call()
    if timed:
        report("Start-up", Work=work, Time=duration(fastest(call, 7)))


def test_idle_ticks_are_no_slower(timed, report):
    r, (base, observed, _) = (
        cc.OnlineReconciler(synthetic.TREE, forgetting=0.9),
        synthetic.stream(synthetic.TREE, 100_000),
    )
    busy = seconds(partial(r.run, base, observed))
    idle = seconds(partial(r.run, np.zeros(base.shape), np.zeros(observed.shape)))
    assert np.isfinite(r.run(base[:100], observed[:100]).mean).all()
    if timed:
        report(
            "Idle input", Work="100,000 ticks of zeros at forgetting 0.9, against signal", Ratio=f"{idle / busy:.2f}"
        )
        assert idle < 2 * busy
