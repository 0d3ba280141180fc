"""Feedback finds what past errors say about the next, and costs little where they say nothing."""

import numpy as np
import pytest
import scipy.signal
from numpy.testing import assert_array_equal

import cohercast as cc
from benches import streams
from benches.synthetic import TREE, stream
from tests.twins import assert_coherent


def echoing(ticks, memory=0.8, seed=0):
    """(base, observed, outcome), where each leaf's error is AR(1) with innovations of unit variance."""
    rng = np.random.default_rng(seed)
    leaves = 50 + 10 * rng.normal(size=(ticks + 1, 5))
    errors = scipy.signal.lfilter([1], [1, -memory], rng.normal(size=(ticks, 5)), axis=0)
    return TREE.aggregate(leaves[1:] - errors), leaves[:-1], TREE.aggregate(leaves[1:])


def rmse(mean, outcome):
    return np.sqrt(np.nanmean((mean - outcome)[..., 3:] ** 2))


@pytest.mark.parametrize("settings", [{}, {"forgetting": 0.999, "strength": 10}], ids=str)
def test_autoregressive_errors_fall_to_their_innovations_and_intervals_follow(settings):
    base, observed, outcome = echoing(3000)
    r = cc.OnlineReconciler(TREE, feedback=True, **settings)
    f, outcome = r.run(base, observed)[500:], outcome[500:]
    assert_coherent(TREE, f.mean)
    assert rmse(base[500:], outcome) > 1.6
    assert rmse(f.mean, outcome) == pytest.approx(1, abs=0.03)
    assert (np.abs(f.mean - outcome) < f.quantile(0.95) - f.mean).mean() == pytest.approx(0.9, abs=0.02)
    assert r.tuning().feedback["latest residual"] == pytest.approx(0.8, abs=0.08)
    assert "x latest residual" in str(r.tuning())


def test_a_missed_season_is_found_at_any_horizon(rng):
    base, observed, outcome = stream(TREE, 2000, delay=9)
    missed = TREE.aggregate(5 * rng.normal(size=(7, 5)))[np.arange(2000) % 7]
    f = cc.OnlineReconciler(TREE, 9, season=7, feedback=True).run(base + missed, observed)
    assert rmse(f.mean[1000:], outcome[1000:]) < 1.1 * rmse(base[1000:], outcome[1000:])


@pytest.mark.parametrize("ticks", [12, 40, 1000])
def test_independent_errors_cost_little(ticks):
    ratios = []
    for seed in range(30):
        base, observed, outcome = echoing(ticks, 0, seed)
        ratios.append(rmse(cc.OnlineReconciler(TREE, feedback=True).run(base, observed).mean, outcome))
        ratios[-1] /= rmse(base, outcome)
    assert np.mean(ratios) < 1.001
    assert max(ratios) < 1.01


@pytest.mark.parametrize("tick", [1, 300])
def test_a_wild_reading_is_soon_forgotten(tick):
    base, observed, outcome = echoing(900)
    base += np.random.default_rng(1).normal(size=base.shape) / 10
    observed[tick, 2] = 1e9
    f = cc.OnlineReconciler(TREE, feedback=True, season=4).run(base, observed)
    assert np.abs(f.mean - outcome)[tick + 1 :].max() < 30
    assert rmse(f.mean[600:], outcome[600:]) < 1.15


def test_old_residuals_fade_while_no_outcome_arrives():
    base, observed, _ = echoing(600)
    observed[500:] = np.nan
    moved = np.abs(cc.OnlineReconciler(TREE, feedback=True).run(base, observed).mean - base).max(axis=1)
    assert moved[520:].max() < 0.01 * moved[499]


def test_a_leaf_that_is_always_forecast_exactly_stays():
    base, observed, outcome = echoing(500)
    base[:, 3] = outcome[:, 3]
    base = TREE.aggregate(base[:, 3:])
    assert cc.OnlineReconciler(TREE, feedback=True).run(base, observed).mean[:, 3] == pytest.approx(outcome[:, 3])


def test_saving_fleets_and_the_halves_of_a_tick_change_nothing():
    base, observed, _ = echoing(200)
    settings = {"feedback": True, "season": 3, "horizon": 2, "forgetting": 0.99, "strength": 5, "intervals": "plain"}
    expected = cc.OnlineReconciler(TREE, **settings).run(base, observed).mean
    fleet = cc.OnlineReconciler(TREE, batch=8, **settings)
    assert_array_equal(fleet.run(*(np.stack([x[:150]] * 8, 1) for x in (base, observed))).mean[:, 5], expected[:150])
    r = cc.OnlineReconciler.from_bytes(fleet.member(5).to_bytes())
    for t in range(150, 200):
        r.observe(observed[t])
        assert_array_equal([r.predict(base[t]).mean, r.issue(base[t]).mean], [expected[t]] * 2)


def test_a_new_leaf_leaves_the_others_their_feedback():
    base, observed, outcome = echoing(1000)
    grown = cc.Hierarchy.from_edges({"total": ["east", "west"], "east": ["a", "b", "c"], "west": ["d", "e", "f"]})
    (r := cc.OnlineReconciler(TREE, feedback=True)).run(base[:900], observed[:900])
    base, observed = grown.aggregate(np.c_[base[900:, 3:], np.ones(100)]), np.c_[observed[900:], np.ones(100)]
    f = r.with_hierarchy(grown).run(base, observed)
    assert_coherent(grown, f.mean)
    assert rmse(f.mean[:, :-1], outcome[900:]) < 1.1


@pytest.mark.slow
def test_real_streams_gain_and_none_loses(data):
    gains = {}
    for name, make in (streams.MAIN | streams.GUIDING | streams.HELD_OUT).items():
        one = make()
        without, gains[name] = (one.gain(one.run(one.reconciler(feedback=on)).mean) for on in (False, True))
        assert gains[name] > without - 0.5, name
    assert np.mean([gains[name] for name in streams.MAIN if name != "market"]) > 6.5


def test_evaluate_splits_the_gain_and_the_report_says_when_feedback_would_help():
    base, observed, outcome = echoing(1500)
    plain, fed = (cc.OnlineReconciler(TREE, feedback=on).run(base, observed) for on in (False, True))
    table = cc.evaluate(fed, base, outcome, skip=300, without_feedback=plain)
    assert table["from_reconciling"] == pytest.approx([0, 0, 0], abs=0.01)  # the base forecasts add up
    assert table["from_feedback"] == pytest.approx([40, 40, 40], abs=5)  # 1 - sqrt(1 - 0.8^2)
    pages = [cc.report.reconciliation_page({"m": (f, base, outcome)}) for f in (plain, fed)]
    assert ["feedback could lower RMSE" in page for page in pages] == [True, False]
