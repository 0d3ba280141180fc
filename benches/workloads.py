"""Everything that is timed. A row yields its contenders, cohercast first; peers that are not installed are left out."""

import atexit
import contextlib
import ctypes
import importlib.util
import io
import os
import shutil
import tempfile
import timeit
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

import cohercast as cc
from benches import baselines, synthetic
from benches.synthetic import DAY

FIXED = {"forgetting": 0.995, "prior": cc.Prior(precision=1.0), "intervals": "plain"}
SHAPES = {  # each with the targets for fixed and default settings, as multiples of the numba loop
    "1 x 12": (lambda: cc.Hierarchy.from_matrix(np.ones((1, 12))), 1, None),
    "3 x 5": (lambda: synthetic.TREE, None, None),
    "7 x 24": (lambda: DAY, 2, 0.5),
    "13 x 41": (lambda: synthetic.random_hierarchy(13, 41), 2, 0.7),
    "36 x 24": (lambda: cc.Hierarchy.temporal([24, 12, 8, 6, 4, 3, 2, 1]), 4, 1.5),
    "49 x 150": (lambda: synthetic.tree(6, 18, 24, 150), 2.5, 1.2),
    "221 x 304": (synthetic.grouped, 2, 2),
    "330 x 520": (lambda: cc.Hierarchy.from_matrix(synthetic.retail(52).aggregation_matrix[-330:]), None, 2.5),
    "1 x 300": (lambda: synthetic.tree(300), None, None),
    "21 x 400": (lambda: synthetic.tree(20, 400), None, None),
    "100 x 120": (lambda: synthetic.random_hierarchy(100, 120, density=0.1), None, None),
}
ALL_CORES = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
ROWS = {}


class Contender(NamedTuple):
    """`units` of work are done by one `call`. A `target` is the least ratio of this one's time to cohercast's."""

    name: str
    call: object
    units: int
    target: float | None = None


def row(name, unit, variants=((),)):
    """Register a generator of contenders, once for each tuple of arguments."""

    def register(contenders):
        for arguments in variants:
            ROWS[name.format(*arguments)] = (unit, partial(contenders, *arguments))

    return register


def installed(module):
    return importlib.util.find_spec(module) is not None


def numbers_of(result):
    """The main numbers of an array result, or of the last in a list. Other results give None."""
    if isinstance(result, list):
        return numbers_of(result[-1])
    if isinstance(result, cc.Forecast):
        return result.mean
    return result.scp if isinstance(result, cc.Scores) else result if isinstance(result, np.ndarray) else None


def noise(*shape, dtype="float64"):
    return np.random.default_rng(0).standard_normal(shape, dtype)


def recursion(function, h, ticks):
    base, _, outcome = synthetic.stream(h, ticks)
    leaves = np.roll(outcome[:, -len(h.leaves) :], h.period, axis=0)
    return partial(function, h.aggregation_matrix.toarray(), base, leaves, h.period, 0.995, 1.0)


def published(target):
    return Contender("published NumPy", recursion(baselines.published_recursion, DAY, 2000), 2000, target)


@cache
def compiled(function):
    import numba

    return numba.njit(function, fastmath=True)


def numba_loop(h, ticks, target):
    """The faster of the two hand-written forms at this size: LAPACK pays only for hundreds of aggregates."""
    calls = [recursion(compiled(form), h, ticks) for form in (baselines.looped_recursion, baselines.lean_recursion)]
    return Contender(
        "numba loop", min(calls, key=lambda call: min(timeit.repeat(call, number=1, repeat=3))), ticks, target
    )


def replay(h, ticks, **settings):
    base, observed, _ = synthetic.stream(h, ticks)
    return partial(cc.OnlineReconciler(h, **settings).run, base, observed)


def ticks_for(h):
    return 128 if h.aggregation_matrix.shape[0] >= 100 else 1000 if len(h.nodes) > 100 else 4000


@row("run, {}, {}", "tick", [(settings, shape) for settings in ("fixed", "default") for shape in SHAPES])
def _(settings, shape):
    build, *targets = SHAPES[shape]
    h = build()
    ticks = ticks_for(h)
    yield Contender("cohercast", replay(h, ticks, **FIXED if settings == "fixed" else {}), ticks)
    yield numba_loop(h, ticks, targets[settings == "default"])
    if (settings, shape) == ("fixed", "7 x 24"):
        yield published(100)


@row("a new default's first 200 ticks, {}", "tick", [("49 x 150",), ("221 x 304",)])
def _(shape):
    """With building it. Its prior is renewed more often while it has few rows."""
    h = SHAPES[shape][0]()
    base, observed, _ = synthetic.stream(h, 200)
    yield Contender("cohercast", lambda: cc.OnlineReconciler(h).run(base, observed), 200)
    yield numba_loop(h, 200, None)


@row("window=365, {}, {}", "tick", list(product(("fixed", "default"), ("1 x 12", "49 x 150"))))
def _(settings, shape):
    h, given = SHAPES[shape][0](), FIXED if settings == "fixed" else {}
    yield Contender("cohercast", replay(h, 1000, window=365, **given), 1000)
    yield Contender("without a window", replay(h, 1000, **given), 1000, 1 / 3)


@row("quantile after a default run, {}", "tick", [("1 x 12",), ("7 x 24",), ("49 x 150",)])
def _(shape):
    run = replay(SHAPES[shape][0](), 2000)
    yield Contender("cohercast", partial(run().quantile, 0.9), 2000)
    yield Contender("the run", run, 2000, 3)


@row("step from Python, {}, {}", "tick", list(product(("fixed", "default"), ("7 x 24", "49 x 150", "221 x 304"))))
def _(settings, shape):
    h = SHAPES[shape][0]()
    ticks = list(zip(*synthetic.stream(h, ticks_for(h))[:2], strict=True))
    step = cc.OnlineReconciler(h, **FIXED if settings == "fixed" else {}).step

    def loop():
        for base, observed in ticks:
            step(base, observed)

    yield Contender("cohercast", loop, len(ticks))
    yield published(20) if (settings, shape) == ("fixed", "7 x 24") else numba_loop(h, len(ticks), None)


def c_function(module, name, *arguments):
    from numba.extending import get_cython_function_address

    return ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(get_cython_function_address(f"cohercast.embed.{module}", name))


def c_step():
    """Tick t of a 7 x 24 stream through the .pxd, for numba loops. `out` holds 32 means and then 32 variances."""
    import numba

    tick = c_function("reconciler", "step", *[ctypes.c_void_p] * 6)

    @numba.njit(inline="always")
    def step(state, base, observed, t, out):
        tick(state, base.ctypes.data + 248 * t, observed.ctypes.data + 8 * t, out.ctypes.data, out.ctypes.data + 256, 0)

    return step


@row("step through the .pxd, fixed, 7 x 24", "tick")
def _():
    import numba

    from cohercast.embed.reconciler import address

    step, r = c_step(), cc.OnlineReconciler(DAY, **FIXED)

    @numba.njit
    def loop(state, base, observed, out):
        for t in range(len(base)):
            step(state, base, observed, t, out)

    base, observed, _ = synthetic.stream(DAY, 4000)
    yield Contender("cohercast", lambda: loop(address(r), base, observed, np.empty(64)), 4000)
    yield published(100)


def fleet(method, members, ticks=64, workers=1, h=DAY, settings=FIXED):
    r, base = cc.OnlineReconciler(h, batch=members, workers=workers, **settings), noise(ticks, members, len(h.nodes))
    observed = noise(ticks, *r._model.call_shapes[1])
    if method == "run without out=":
        return partial(r.run, base, observed)
    if method == "run":
        return partial(r.run, base, observed, out=r.run(base, observed))
    out = r.step(base[0], observed[0])
    return lambda: [r.step(base[t], observed[t], out=out) for t in range(ticks)]


@row("fleet of 1,024, {}, fixed, 7 x 24", "member-tick", [("run",), ("step",), ("run without out=",)])
def _(method):
    yield Contender("cohercast", fleet(method, 1024), 64 * 1024)
    yield numba_loop(DAY, 2000, None if "without" in method else 2.5)
    # Each tick reads 32 doubles and writes 62. `step` also turns over the state and one slot of the queue.
    model = cc.OnlineReconciler(DAY, batch=1024, **FIXED)._model
    stepped = method == "step"
    streamed = np.zeros((64, 1024 * (32 + model.slot.size if stepped else 94)))
    kept = np.zeros(1024 * (model.state.size + 62) * stepped)

    def touch():
        for values in streamed:
            np.negative(values, out=values)
            np.negative(kept, out=kept)

    if method in ("run", "step"):
        yield Contender("floor: memory", touch, 64 * 1024)


@row("fleet of 1,000, step, {}, {}", "member-tick", [("fixed", "3 x 5"), ("fixed", "36 x 24"), ("default", "7 x 24")])
def _(settings, size):
    h = SHAPES[size][0]()
    yield Contender("cohercast", fleet("step", 1000, 32, 1, h, FIXED if settings == "fixed" else {}), 32 * 1000)
    yield numba_loop(h, 2000, None)


def fftw_alone(length, instances, series):
    import pyfftw

    segment = baselines.default_segment(length)
    count = ((length - segment) // (segment // 2) + 1) * series * instances / 2
    arrays = [pyfftw.zeros_aligned((max(8, 4096 // segment), segment), complex) for _ in range(2)]
    plan = pyfftw.FFTW(*arrays, flags=["FFTW_MEASURE"])
    pyfftw.forget_wisdom()  # or the library's own plans would follow it
    return lambda: [plan.execute() for _ in range(round(count / len(arrays[0])))]


def jax_score(x, y, f):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    segment = baselines.default_segment(x.shape[1])
    index = np.arange(0, x.shape[1] - segment + 1, segment // 2)[:, None] + np.arange(segment)
    taper = baselines.hann(segment).astype(x.dtype)
    jitted = jax.jit(partial(baselines.score_batch, spectra=lambda v: jnp.fft.rfft(v[:, index] * taper), xp=jnp))
    arrays = [None if values is None else jnp.asarray(values) for values in (x, y, f)]
    return lambda: jax.block_until_ready(jitted(*arrays))


def torch_score(x, y, f):
    import torch

    torch.set_num_threads(1)
    segment, size = baselines.default_segment(x.shape[1]), max(1, 2**16 // x.shape[1])
    taper = torch.from_numpy(baselines.hann(segment).astype(x.dtype))
    parts = [
        [None if v is None else torch.from_numpy(v[i : i + size]) for v in (x, y, f)] for i in range(0, len(x), size)
    ]
    return lambda: [
        baselines.score_batch(*part, lambda v: torch.fft.rfft(v.unfold(1, segment, segment // 2) * taper), torch)
        for part in parts
    ]


LENGTHS = (24, 96, 192, 336, 720)
LONG_TARGETS = {2048: 4, 3394: 1.5, 4096: 4, 5000: 4, 8192: 4, 16_384: 4, 16_396: 1.5, 65_536: 2.4}
SCORINGS = [(n, dtype, f) for n in LENGTHS for dtype in ("float64", "float32") for f in ("", ", forecast")]


@row("score, N = {}, {}{}", "instance", [*SCORINGS, *((n, "float64", "") for n in (101, 719, *LONG_TARGETS))])
def _(length, dtype, with_forecast):
    x, y, f = noise(3, max(8, 10**6 // length), length, dtype=dtype)
    f, listed = f if with_forecast else None, length in LENGTHS
    yield Contender("cohercast", partial(cc.score, x, y, f), len(x))
    target = (8 if length == 96 else 4) if listed and dtype == "float64" else LONG_TARGETS.get(length)
    yield Contender("chunked NumPy", partial(baselines.chunked_score, x, y, f), len(x), target)
    for peer, build in (("jax", jax_score), ("torch", torch_score)):
        if installed(peer):
            yield Contender(peer, build(x, y, f), len(x), 2 if listed else None)
    if dtype == "float64" and not with_forecast:
        yield Contender("floor: FFTW", fftw_alone(length, len(x), 2), len(x))


@row("score, N = 96, 3 channels last, float32", "instance")
def _():
    x, y = noise(2, 4000, 96, 3, dtype="float32")
    yield Contender("cohercast", partial(cc.score, x, y, axis=1), 12_000)
    yield Contender(
        "chunked NumPy", lambda: baselines.chunked_score(*(v.swapaxes(1, 2).reshape(-1, 96) for v in (x, y))), 12_000
    )


@row("score, N = 96, one instance", "instance")
def _():
    x, y = noise(2, 1, 96)
    yield Contender("cohercast", partial(cc.score, x, y), 1)
    yield Contender("chunked NumPy", partial(baselines.chunked_score, x, y), 1)


@row("score through the .pxd, N = 96, {} at a time", "instance", [(1,), (64,)])
def _(count):
    import numba

    from cohercast.embed.scorer import Plan, address

    score, plan = c_function("scorer", "score", *[ctypes.c_void_p] * 4, ctypes.c_ssize_t, ctypes.c_void_p), Plan(96)

    @numba.njit
    def loop(state, x, y, out):
        for first in range(0, len(x), count):
            score(state, x.ctypes.data + 768 * first, y.ctypes.data + 768 * first, 0, count, out.ctypes.data)

    x, y = noise(2, 2048, 96)
    yield Contender("cohercast", lambda: loop(address(plan), x, y, np.empty(10 * count)), 2048)
    yield Contender("chunked NumPy", partial(baselines.chunked_score, x, y), 2048)


@row("scan, horizon {}, {} channels", "origin", [(96, 7), (720, 7), (101, 3)])
def _(horizon, channels):
    series = noise(17_420, channels)
    windows = np.lib.stride_tricks.sliding_window_view(series[:, 0].copy(), 2 * horizon)[:3000]
    yield Contender("cohercast", partial(cc.scan, series, horizon), (len(series) - 2 * horizon + 1) * channels)
    yield Contender(
        "chunked NumPy", partial(baselines.chunked_score, *np.hsplit(windows, 2)), 3000, 30 if channels == 7 else None
    )


@row("welch, N = {}, {} instances", "instance", [(96, 1), (96, 10_000), (720, 1), (720, 2000)])
def _(length, instances):
    from scipy.signal import coherence

    x, y = noise(2, instances, length)
    yield Contender("cohercast", partial(cc.welch, x, y), instances)
    yield Contender(
        "scipy coherence",
        partial(coherence, x, y, nperseg=baselines.default_segment(length), detrend=False),
        instances,
        10,
    )


@row("{}, N = 96, 7 channels", "instance", [("score_multivariate",), ("score_nonlinear",), ("Summary.update",)])
def _(function):
    x, y = noise(2, 2000, 96, 7)
    calls = {
        "score_multivariate": partial(cc.score_multivariate, x, y, 1, 2),
        "score_nonlinear": partial(cc.score_nonlinear, x, y, axis=1),
        "Summary.update": partial(cc.Summary().update, x, y, x, axis=1, bands=3),
    }
    yield Contender("cohercast", calls[function], 14_000)


@row("reference_error, {} + {} values", "instance", [(96, 96), (24, 1), (2048, 24)])
def _(length, horizon):
    x, y = np.hsplit(noise(2**19 // length, length + horizon), [length])
    yield Contender("cohercast", partial(cc.reference_error, x, y, 12), len(x))
    one_by_one = partial(baselines.reference_error, x[0], y[0], 12)
    yield Contender("NumPy and SciPy", one_by_one, 1, 100 if length == 96 else None)


@row("frames.score, horizon 96, 10 series", "instance")
def _():
    import polars as pl

    series, times = np.divmod(np.arange(200_000), 20_000)
    frame = pl.DataFrame({"unique_id": series, "ds": times, "y": noise(200_000)})
    call = partial(cc.frames.score, frame, horizon=96)
    yield Contender("cohercast", call, len(call()))


@row("evaluate, 7 x 24", "tick")
def _():
    base, observed, outcome = synthetic.stream(DAY, 8000)
    run = partial(cc.OnlineReconciler(DAY).run, base, observed)
    yield Contender("cohercast", partial(cc.evaluate, run(), base, outcome), 8000)
    yield Contender("the run", run, 8000, 1 / 3)


@row("frames.evaluate, 555 series, 20 cutoffs of 12", "row")
def _():
    from utilsforecast import evaluation, losses

    h = synthetic.grouped()
    cv, series = synthetic.cross_validation(h, 20, 12, 12, ["a", "b"])
    metrics = [losses.mae, losses.rmse, partial(losses.mase, seasonality=12)]
    ours = partial(cc.frames.evaluate, cv, h, series, ["mae", "rmse", "mase"], season=12)
    yield Contender("cohercast", ours, len(cv))
    yield Contender("utilsforecast", partial(evaluation.evaluate, cv, metrics, train_df=series), len(cv), 2)


BATCHES = {
    31: lambda: DAY,
    555: synthetic.grouped,
    4354: lambda: synthetic.retail(300),
    42_840: lambda: synthetic.retail(3049),
}


@row("mint_shrink, {:,} nodes", "fit and 28 horizons", [(nodes,) for nodes in BATCHES])
def _(nodes):
    h = BATCHES[nodes]()
    base, observed, outcome = synthetic.stream(h, 393)
    yield Contender(
        "cohercast", partial(cc.reconcile, base[365:], h, "mint_shrink", (outcome - base)[:365], center=True), 1
    )
    if nodes < 5000:
        from hierarchicalforecast.methods import MinTrace

        arrays = [h.summing_matrix.toarray(), *(values.T.copy() for values in (base[365:], outcome[:365], base[:365]))]
        yield Contender(
            "hierarchicalforecast", lambda: MinTrace("mint_shrink").fit_predict(*arrays), 1, 50 if nodes > 1000 else 2
        )
    else:
        r = cc.OnlineReconciler(h, window=365)
        for t in range(366):  # fills the window without solving for each row
            errors = (outcome[t] - base[t])[-len(h.leaves) :]
            r._model.window_solver.learn(r._state.of_member(0, 0), h._constraints @ base[t], errors, 1, 1, 1)
        r.run(base[:2], observed[:2])
        yield Contender("one online tick, window=365", partial(r.step, base[2], observed[2]), 1)


@row("mint_shrink's variances, 4,354 nodes, {:,} rows", "row", [(500,), (1825,), (5000,)])
def _(rows):
    h = BATCHES[4354]()
    base, _, outcome = synthetic.stream(h, rows)
    fit = partial(cc.reconcile, base[0], h, residuals=outcome - base)
    yield Contender("cohercast", lambda: fit().variance, rows)
    yield Contender("floor: the fit", fit, rows)


@row("frames, mint_shrink with intervals, 31 nodes, {:,} cutoffs", "cutoff", [(1000,), (5000,)])
def _(cutoffs):
    h = cc.Hierarchy.from_matrix(DAY.aggregation_matrix, DAY.nodes)
    frame, series = synthetic.cross_validation(h, cutoffs, 12)
    means = partial(cc.frames.reconcile, frame, h, fitted=series.assign(m=series["y"] + noise(len(series))))
    yield Contender("cohercast", partial(means, level=[90]), cutoffs)
    yield Contender("floor: fitting the means", means, cutoffs)


@row("frames, mint_shrink, 555 nodes", "call")
def _():
    from hierarchicalforecast.core import HierarchicalReconciliation
    from hierarchicalforecast.methods import MinTrace

    h = synthetic.grouped()
    (matrix, tags), frame = (
        synthetic.nixtla_hierarchy(h),
        synthetic.cross_validation(h, 1, 228)[0].drop(columns="cutoff"),
    )
    later = frame["ds"] > frame["ds"].unique()[215]
    ahead, fitted = frame[later].drop(columns="y"), frame[~later]
    yield Contender("cohercast", partial(cc.frames.reconcile, ahead, matrix, tags, fitted=fitted, center=True), 1)
    peer = HierarchicalReconciliation([MinTrace("mint_shrink")])
    yield Contender("hierarchicalforecast", partial(peer.reconcile, ahead, tags, matrix, fitted), 1, 3)


@cache
def on_disk(rows, step):
    """A folder, removed at exit, with a cross-validation frame of 31 series and 24 horizons, and its hierarchy."""
    h, folder = cc.Hierarchy.from_matrix(DAY.aggregation_matrix, DAY.nodes), Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    synthetic.cross_validation(h, rows // (31 * 24), 24, step)[0].to_parquet(folder / "cv.parquet")
    synthetic.nixtla_hierarchy(h)[0].to_csv(folder / "S.csv", index=False)
    return folder, h


@row("frames, online, {:,} rows, cutoffs {} apart", "row", [(10**6, 1), (10**7, 1), (10**6, 24)])
def _(rows, step):
    import pandas as pd
    import polars as pl

    folder, h = on_disk(rows, step)
    path, keys = folder / "cv.parquet", ["cutoff", "ds", "unique_id"]
    yield Contender("cohercast", partial(cc.frames.reconcile_online, pl.read_parquet(path), h, level=[80]), rows)
    yield Contender("from pandas", partial(cc.frames.reconcile_online, pd.read_parquet(path), h, level=[80]), rows)
    yield Contender("read and sort, Polars", lambda: pl.read_parquet(path).sort(keys), rows, 1 / 5)
    yield Contender("read and sort, pandas", lambda: pd.read_parquet(path).sort_values(keys), rows, 1 / 5)


@row(
    "command line, {}, {:,} rows of {}",
    "row",
    [(c, r, k) for c in ("reconcile", "score") for r, k in ((10**6, "Parquet"), (10**6, "CSV"), (10**5, "CSV"))],
)
def _(command, rows, kind):
    import pandas as pd

    from cohercast.cli import main

    folder, _ = on_disk(rows, 1)
    source, read = folder / f"cv.{kind.lower()}", pd.read_parquet
    if kind == "CSV":
        pd.read_parquet(folder / "cv.parquet").to_csv(source, index=False)
        read = partial(pd.read_csv, parse_dates=["ds", "cutoff"])
    more = ["--hierarchy", folder / "S.csv", "-o", folder / f"out.{kind.lower()}"] if command == "reconcile" else []

    def call():
        with contextlib.redirect_stdout(io.StringIO()):
            assert main([command, *map(str, [source, *more])]) == 0

    yield Contender("cohercast", call, rows)
    yield Contender("pandas reading alone", partial(read, source), rows)
