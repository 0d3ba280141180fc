"""What must hold for any hierarchy and any signal."""

from itertools import pairwise
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import cohercast as cc
from benches.baselines import chunked_score
from benches.synthetic import random_hierarchy, stream
from cohercast import _kernels
from tests import twins
from tests.twins import assert_close, assert_coherent

TICKS = 60
seeds = st.integers(0, 2**32)
plain = st.builds(random_hierarchy, st.integers(1, 20), st.integers(2, 20), seeds)
temporal = st.sampled_from([[2, 1], [6, 3, 2, 1], [9, 3, 1], [17, 1]]).map(cc.Hierarchy.temporal)
hierarchies = plain | temporal | st.builds(lambda seed, day: random_hierarchy(2, 3, seed).cross(day), seeds, temporal)
settings = st.fixed_dictionaries(
    {},
    optional={
        "forgetting": st.floats(0.9, 1),
        "strength": st.floats(0.1, 100) | st.just("mint"),
        "prior": st.just("bottom_up"),
        "update_every": st.integers(1, 5),
        "nonnegative": st.booleans(),
        "full_covariance": st.booleans(),
        "feedback": st.booleans(),
    },
)
isas = st.sampled_from(_kernels.AVAILABLE)


def gappy(h, seed):
    base, observed, _ = stream(h, TICKS, seed=seed)
    rng = np.random.default_rng(seed)
    return (np.where(rng.random(values.shape) < 0.01, np.nan, values) for values in (base, observed))


@given(hierarchies, settings, seeds, st.sets(st.integers(0, TICKS), max_size=12), isas)
def test_chunking_does_not_matter_and_the_future_cannot_leak(h, options, seed, cuts, isa):
    base, observed = gappy(h, seed)
    with mock.patch.object(_kernels, "isa", isa):
        whole, chunked, changed = (cc.OnlineReconciler(h, **options) for _ in range(3))
    f = whole.run(base, observed)
    for first, last in pairwise([0, *sorted(cuts), TICKS]):
        part = chunked.run(np.asfortranarray(base[first:last]), observed[first:last])
        assert_array_equal([part.mean, part.variance], [f.mean[first:last], f.variance[first:last]])
    cut = min(cuts, default=30)
    base[cut:] *= 3
    observed[cut:] += 1
    other = changed.run(base, observed)
    assert_array_equal([other.mean[:cut], other.variance[:cut]], [f.mean[:cut], f.variance[:cut]])


@given(plain, settings, seeds, st.floats(-20, 20), isas)
def test_online_results_add_up_in_any_order_unit_and_instruction_set(h, options, seed, exponent, isa):
    base, observed, _ = stream(h, TICKS, seed=seed)
    f = cc.OnlineReconciler(h, **options).run(base, observed)
    assert_coherent(h, f.mean)
    (agg, k, m), rng, unit = twins.parts(h), np.random.default_rng(seed), 10**exponent
    rows, columns = rng.permutation(k), rng.permutation(m)
    order, shuffled = np.r_[rows, k + columns], cc.Hierarchy.from_matrix(agg[rows][:, columns])
    with mock.patch.object(_kernels, "isa", isa):
        other = cc.OnlineReconciler(shuffled, **options).run(unit * base[:, order], unit * observed[:, columns])
    assert_close(other.mean / unit, f.mean[:, order], 1e-10)
    assert_close(other.variance / unit**2, f.variance[:, order], 1e-6)


@given(hierarchies, st.integers(3, 80), seeds, isas)
def test_batch_mint_equals_its_twin_and_is_a_projection(h, rows, seed, isa):
    base, _, outcome = stream(h, rows, seed=seed)
    with mock.patch.object(_kernels, "isa", isa):
        fitted = cc.fit(h, residuals=outcome - base)
        mean = fitted.apply(base).mean
    assert_close(mean, base @ twins.gls_projection(h, twins.shrunk_covariance(outcome - base)[0]).T)
    assert_close(fitted.apply(mean).mean, mean, 1e-12)


@given(st.integers(9, 300), st.integers(1, 5), st.integers(1, 20), st.integers(1, 4), st.floats(-30, 30), seeds, isas)
def test_scans_and_scores_equal_numpy_in_any_layout_and_unit(length, channels, origins, stride, exponent, seed, isa):
    rng = np.random.default_rng(seed)
    series = rng.normal(size=(2 * length + (origins - 1) * stride, channels)).cumsum(axis=0)
    history, actual = np.split(
        np.lib.stride_tricks.sliding_window_view(series, 2 * length, axis=0)[::stride], 2, axis=-1
    )
    forecast = actual + rng.normal(size=actual.shape)
    with mock.patch.object(_kernels, "isa", isa):
        scored = cc.score(history, actual, forecast, axis=-1, workers=2)
        scanned = cc.scan(
            10**exponent * series.T, length, 10**exponent * forecast.swapaxes(1, 2), axis=1, stride=stride
        )
    expected = chunked_score(*(values.reshape(-1, length) for values in (history, actual, forecast)))
    for name in ("coherent_share", "lur"):
        assert_allclose(getattr(scored, name).ravel(), expected[name], rtol=1e-9)
        assert_allclose(getattr(scanned, name).T, getattr(scored, name), rtol=1e-9)
    assert ((scored.scp >= 0) & (scored.scp <= scored.coherent_share + 1e-15) & (scored.coherent_share <= 1)).all()
