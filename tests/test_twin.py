"""The kernels against tests/reference, stage for stage and on every kind of input."""

import numpy as np
import pytest

import cohercast as cc
from benches import streams
from benches.synthetic import DAY, TREE, grouped, random_hierarchy, stream
from tests.reference import tick
from tests.twins import assert_close

PROBABILITIES = (0.01, 0.3, 0.9)


def assert_equals_twin(reconciler, f, base, observed, horizon=0, **extra):
    expected = tick.run(reconciler, base, observed, PROBABILITIES, horizon, **extra)
    assert_close(f.mean, expected[:, 0])
    assert_close(np.sqrt(f.variance), np.sqrt(expected[:, 1]))
    assert_close(f.quantile(PROBABILITIES), expected[:, 2:].swapaxes(0, 1))


def with_gaps(rng, *arrays, rate=0.01):
    for values in arrays:
        values[rng.random(values.shape) < rate * min(1, 8 / values[0].size)] = np.nan
        values[rng.random(len(values)) < rate] = np.nan


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"season": 5, "horizon": 3, "update_every": 2},
        {"window": 40, "horizon": 2},
        {"prior": cc.Prior(2.0, 0.1)},
        {"prior": "bottom_up", "forgetting": 0.98, "intervals": "plain"},
        {"strength": 3},
        {"feedback": True, "season": 5, "horizon": 3, "update_every": 2},
        {"feedback": True, "forgetting": 0.98, "strength": 3},
        {"forgetting": 0.98, "strength": 3, "intervals": "plain"},
    ],
    ids=str,
)
def test_troubled_streams(settings, isa, rng):
    """With gaps, a leaf that is seldom seen, wild rows that come back, a closed spell and a lasting change."""
    ticks, r = 330, cc.OnlineReconciler(TREE, **settings)
    base, observed, _ = stream(TREE, ticks, settings.get("horizon", 1))
    observed += 3 * np.sin(np.arange(ticks) / 4)[:, None] * ("feedback" in settings)
    base[[0, 60, 70, 80, 90], 3] *= 20
    base[100:110], observed[101:113] = 0, 0
    base[280:, 0] += 300
    observed[:40:2, 0] = observed[1:40:2, 1] = np.nan
    observed[200, 4] = -1
    extra = {"regressors": rng.normal(size=(ticks, 1)), "row_variance": rng.uniform(0.5, 2, ticks)}
    quantiles = {0.1: base - rng.uniform(1, 3, base.shape), 0.8: base + 2, 0.975: base + 5}
    with_gaps(rng, base, observed, extra["regressors"], *quantiles.values())
    quantiles = None if "intervals" in settings else quantiles
    f = r.run(base, observed, base_quantiles=quantiles, **extra)
    assert_equals_twin(r, f, base, observed, quantiles=quantiles, **extra)


@pytest.mark.parametrize(
    ("h", "settings"),
    [
        (DAY, {"lead": 3, "feedback": True}),
        (TREE.cross(cc.Hierarchy.temporal([2, 1])), {}),
        (random_hierarchy(170, 30), {}),
    ],
    ids=["day", "cross-temporal", "large"],
)
def test_other_shapes(h, settings, isa, rng):
    base, observed, _ = stream(h, 20 + 3 * h.period)
    with_gaps(rng, base, observed)
    r = cc.OnlineReconciler(h, **settings)
    assert_equals_twin(r, r.run(base, observed), base, observed)


@pytest.mark.parametrize(
    "h",
    [random_hierarchy(9, 14), random_hierarchy(24, 60, density=0.05), grouped(22, 2), random_hierarchy(70, 40)],
    ids=["two panels", "sparse", "crossed", "nine panels"],
)
@pytest.mark.parametrize("settings", [{}, {"forgetting": 0.98, "strength": 0.5, "intervals": "plain"}], ids=str)
def test_inverses_panels_and_sparse_factors(h, settings, isa, rng):
    """Long enough for priors to be held. One regressor wakes late, and the other has an outlier."""
    base, observed, _ = stream(h, 70)
    regressors = rng.normal(size=(70, 2))
    regressors[:45, 0], regressors[60, 1] = 0, 1e4
    base[55, 2] = observed[58, 1] = np.nan
    r = cc.OnlineReconciler(h, **settings)
    assert_equals_twin(r, r.run(base, observed, regressors=regressors), base, observed, regressors=regressors)


@pytest.mark.parametrize(
    "settings", [{}, {"window": 20}, {"forgetting": 0.99, "prior": cc.Prior(1.0), "feedback": True}], ids=str
)
def test_nonnegative_means(settings, isa):
    base, observed, _ = stream(TREE, 100)
    base, observed = base - TREE.aggregate(np.full(5, 49)), np.maximum(observed - 49, 0)
    base[50, 4] = np.nan
    r = cc.OnlineReconciler(TREE, nonnegative=True, **settings)
    f = r.run(base, observed)
    assert (f.mean == 0).mean() > 0.1
    assert_equals_twin(r, f, base, observed)


@pytest.mark.parametrize(
    ("h", "count", "settings"),
    [(TREE, 2, {}), (TREE, 5, {"horizon": 3, "update_every": 2, "feedback": True}), (DAY, 4, {"strength": 3})],
    ids=["two", "five", "day"],
)
def test_combined_models(h, count, settings, isa, rng):
    """One is noisy, one breaks for a while, and all have gaps."""
    base, observed, _ = stream(h, 200, settings.get("horizon", 1))
    base = base[:, None] + rng.normal(size=(200, count, 1)) + rng.normal(size=(200, count, base.shape[1]))
    base[:, 0] += 2 * rng.normal(size=base[:, 0].shape)
    base[90:120, 1] *= 3
    base[:30, 0] = base[150:160, 1, :2] = base[170, :, 0] = base[175, :, -1] = np.nan
    with_gaps(rng, base, observed)
    r = cc.OnlineReconciler(h, models=list("abcde"[:count]), **settings)
    assert_equals_twin(r, r.run(base, observed), base, observed)


@pytest.mark.slow
@pytest.mark.parametrize("gaps", [False, True], ids=["whole", "gaps"])
@pytest.mark.parametrize("name", streams.MAIN)
def test_real_streams(name, gaps, data, rng):
    one = streams.MAIN[name]()
    if gaps:
        one = one._replace(base=one.base.copy(), observed=one.observed.copy())
        with_gaps(rng, one.base, one.observed)
    f = one.run(r := one.reconciler(feedback=gaps))
    for h in range(len(one.horizons)):
        quantiles = {p: values[:, h] for p, values in (one.quantiles or {}).items()}
        assert_equals_twin(r, f[:, h], one.base[:, h], one.observed, h, quantiles=quantiles)
