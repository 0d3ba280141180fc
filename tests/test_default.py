"""Inputs on which a learner can do harm, or disagree with itself."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import cohercast as cc
from benches import streams
from benches.synthetic import TREE, retail, stream
from tests.twins import assert_close, assert_coherent

PAIR = cc.Hierarchy.from_edges({"total": ["a", "b"]})


@pytest.mark.parametrize("settings", [{}, {"nonnegative": True}, {"window": 60}], ids=str)
def test_a_real_spike_in_page_views_leaves_the_total_near_its_base_forecast(settings, data):
    one = streams.smoothed(*streams.tabled("wiki2"), 7, 240, list(range(1, 8)))
    total = one.run(one.reconciler(**settings)).mean[..., 0]
    assert_allclose(total, one.base[..., 0], rtol=0.5)


@pytest.mark.parametrize("window", [None, 100])
def test_a_spike_where_incoherence_has_been_small_is_not_multiplied(window, rng):
    base, observed, _ = stream(TREE, 200)
    base[:, 2] = base[:, 6:].sum(axis=1) + 1e-3 * rng.normal(size=200)
    base[-1, 6] += 500
    mean = cc.OnlineReconciler(TREE, window=window).run(base, observed).mean
    assert abs(mean[-1] - base[-1]).max() < 501


@pytest.mark.parametrize("settings", [{}, {"forgetting": 0.99, "strength": 30}, {"window": 50}], ids=str)
def test_what_is_added_to_negative_leaves_is_taken_from_others(settings, rng):
    h, rate = cc.Hierarchy.from_matrix(np.ones((1, 100))), 0.2
    base = np.column_stack([100 * rate + rng.normal(size=300), rate + 0.45 * rng.normal(size=(300, 100))])
    f = cc.OnlineReconciler(h, nonnegative=True, **settings).run(base, rng.poisson(rate, (300, 100)))
    assert base[:, 1:].clip(0).sum(axis=1).mean() > 1.4 * 100 * rate
    assert f.mean.min() == 0
    assert f.mean[:, 0].mean() == pytest.approx(100 * rate, rel=0.03)
    assert_coherent(h, f.mean)


@pytest.mark.parametrize("settings", [{}, {"forgetting": 0.99, "strength": 30}], ids=str)
def test_a_tiny_weight_is_not_taken_for_none(settings, rng):
    h, units = cc.Hierarchy.from_matrix([[1, 1, 0], [1, 1, 1e-8]]), np.array([1, 1, 1e8])
    leaves = (10 + rng.normal(size=(51, 3))) * units
    base = h.aggregate(leaves[1:]) + rng.normal(size=(50, 5)) * np.r_[1, 1, units]
    r = cc.OnlineReconciler(h, **settings)
    assert_allclose(r.run(base, leaves[:-1]).mean[-1], r.weights().apply(base[-1]), rtol=1e-10)


@pytest.mark.parametrize("forgetting", ["auto", 0.99])
@pytest.mark.parametrize("window", [None, 5])
def test_a_priors_mean_holds_for_inputs_of_any_size(forgetting, window):
    r = cc.OnlineReconciler(PAIR, forgetting=forgetting, prior=cc.Prior(1.0, 0.5), window=window)
    assert_allclose([r.predict([2e6, 0, 0]).mean, r.weights().apply([2e6, 0, 0])], [[2e6, 1e6, 1e6]] * 2)


def test_a_window_that_cannot_be_solved_is_refused_before_any_tick():
    overlapping = cc.Hierarchy.from_matrix(scipy.sparse.csr_array(np.ones((12_000, 2))), levels=[0] * 12_000 + [1, 1])
    with pytest.raises(ValueError, match=r"overlaps between aggregates.*GiB"):
        cc.OnlineReconciler(overlapping, window=5)
    with pytest.raises(ValueError, match="shorter window"):
        cc.OnlineReconciler(retail(3049), window=20_000)


def test_a_hierarchy_too_large_for_the_dense_state_picks_a_window_unless_settings_are_explicit():
    assert cc.OnlineReconciler(retail(600), range(1, 29)).settings.window == 140
    assert cc.OnlineReconciler(TREE, range(1, 29)).settings.window is None
    with pytest.raises(ValueError, match=r"GiB.*set window="):
        cc.OnlineReconciler(retail(3049), forgetting=0.99, strength=1)


def test_threads_that_blas_starts_during_a_tick_keep_subnormal_numbers():
    program = """
import os, numpy as np, scipy.linalg.blas, cohercast as cc
rng = np.random.default_rng(0)
r = cc.OnlineReconciler(cc.Hierarchy.from_matrix(rng.random((400, 40))), window=300)
if not os.fork():  # which stops BLAS's threads, until it next needs them
    r.run(rng.normal(size=(3, 440)), rng.normal(size=(3, 40)))
    tiny = np.full((400, 400), 1e-160)
    os._exit(int(not ((tiny @ tiny.copy()).all() and scipy.linalg.blas.dgemm(1, tiny, tiny).all())))
raise SystemExit(os.wait()[1] != 0)
"""
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "2"})


def test_weights_read_columns_by_label():
    base, observed, _ = stream(TREE, 20)
    r, frame = cc.OnlineReconciler(TREE), pd.DataFrame(base, columns=TREE.nodes)
    r.run(base, observed)
    assert_close(r.weights().apply(frame.iloc[:, ::-1]), r.weights().apply(base), 0)
    with pytest.raises(ValueError, match="lacks 'west'"):
        r.weights().apply(frame.rename(columns={"west": "wset"}))
