"""Warm starts, changed hierarchies and overrides, on arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cohercast as cc
from benches.synthetic import DAY, TREE, retail, stream
from tests import twins
from tests.twins import assert_close, assert_coherent, assert_identical

GROWN = cc.Hierarchy.from_edges({"total": ["west", "east"], "east": ["new", "a", "b", "c"], "west": ["e", "d"]})
OLD_NODES = [GROWN.nodes.index(node) for node in TREE.nodes]
SETTINGS = [{}, {"window": 80, "season": 3}, {"forgetting": 0.99, "strength": "mint", "full_covariance": True}]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_reordered_hierarchy_continues_with_the_same_numbers(settings):
    reordered = cc.Hierarchy.from_edges({"total": ["west", "east"], "east": ["c", "a", "b"], "west": ["e", "d"]})
    nodes, leaves = (
        [old.index(name) for name in new]
        for old, new in ((TREE.nodes, reordered.nodes), (TREE.leaves, reordered.leaves))
    )
    (base, observed, _), r = stream(TREE, 60, 3), cc.OnlineReconciler(TREE, 3, **settings)
    r.run(base[:40], observed[:40])
    f = r.with_hierarchy(reordered).run(base[40:, nodes], observed[40:, leaves])
    assert_close(f.quantile(0.9), r.run(base[40:], observed[40:]).quantile(0.9)[:, nodes], 1e-12)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("adds", [True, False], ids=["added", "retired"])
def test_what_was_learned_outlives_a_leaf_that_comes_or_goes(settings, adds):
    errors, hits = np.zeros(2), []
    for seed in range(6):
        base, observed, outcome = stream(GROWN, 230, 2, seed)
        base[:, GROWN.nodes.index("west")] += 30 * np.random.default_rng(seed).normal(size=230)
        new = np.isin(GROWN.nodes, ["new", "east", "total"])
        small = [
            (values - np.outer(outcome[:, GROWN.nodes.index("new")], new))[:, OLD_NODES] for values in (base, outcome)
        ]
        seen = observed[:, [GROWN.leaves.index(leaf) for leaf in TREE.leaves]]
        before, after = [(TREE, small[0], seen, small[1]), (GROWN, base, observed, outcome)][:: 1 if adds else -1]
        r = cc.OnlineReconciler(before[0], 2, **settings)
        r.run(before[1][:200], before[2][:200])
        h, base, observed, outcome = after[0], *(values[200:] for values in after[1:])
        kept, fresh = (
            each.run(base, observed) for each in (r.with_hierarchy(h), cc.OnlineReconciler(h, 2, **settings))
        )
        assert_coherent(h, kept.mean)
        errors += [((f.mean - outcome) ** 2).sum() for f in (kept, fresh)]
        hits.append((kept.quantile(0.05) < outcome) & (outcome < kept.quantile(0.95)))
        assert np.isfinite(kept.variance).all()
    assert errors[0] < errors[1]
    assert np.mean(hits) == pytest.approx(0.9, abs=0.04)


def test_a_new_series_in_a_cross_temporal_hierarchy_is_not_learned_before_its_first_period():
    old, new = (h.cross(cc.Hierarchy.temporal([3, 1])) for h in (TREE, GROWN))
    r = cc.OnlineReconciler(old)
    r.run(*stream(old, 50)[:2])
    r = r.with_hierarchy(new)
    r.run(*stream(new, 3)[:2])
    assert_array_equal(np.isnan(r.weights().leaf_variance), [leaf.startswith("new") for leaf in new.leaves])
    with pytest.raises(ValueError, match="spans 1 ticks"):
        r.with_hierarchy(TREE)


def test_members_and_horizons_can_be_taken_and_added(rng):
    base, observed = rng.normal(size=(30, 3, 2, 8)), rng.normal(size=(30, 3, 5))
    fleet = cc.OnlineReconciler(TREE, [1, 3], batch=3)
    fleet.run(base[:20], observed[:20])
    f = fleet.member(2).with_horizons([2]).run(base[20:, 2, [0, 0, 1]], observed[20:, 2])
    assert_identical(f[:, ::2], fleet.run(base[20:], observed[20:])[:, 2])


@pytest.mark.parametrize("h", [TREE, DAY], ids=["tree", "day"])
def test_a_warm_start_counts_each_row_for_a_fifth(h):
    base, _, outcome = stream(h, 40)
    r = cc.OnlineReconciler(h, forgetting=1, strength=2)
    r.warm_start(outcome - base)
    assert_close(r.predict(base[0]).mean, twins.corrected(h, base[0], twins.one_shot(h, base, outcome, 1, 10)[0]))
    assert r.ticks == 0


@pytest.mark.parametrize("settings", [*SETTINGS, {"batch": 2}], ids=str)
def test_a_warm_start_gives_intervals_at_every_horizon(settings):
    base, _, outcome = stream(TREE, 300)
    residuals, r = (outcome - base)[:100], cc.OnlineReconciler(TREE, [1, 9], **settings)
    residuals[5, 2] = residuals[7] = np.nan
    r.warm_start(residuals)
    f = r.predict(
        np.broadcast_to(base[100:].reshape(200, *[1] * len(r.settings.lead_shape), 8), (200, *r.settings.lead_shape, 8))
    )
    lower, upper = (limit.reshape(200, -1, 8)[:, -2:] for limit in f.interval(0.9))
    assert ((lower[:, 0] < outcome[100:]) & (outcome[100:] < upper[:, 0])).mean() == pytest.approx(0.92, abs=0.04)
    assert ((upper - lower)[:, 1] > 1.5 * (upper - lower)[:, 0]).all()
    r.issue(f.mean[0])
    with pytest.raises(RuntimeError, match="before the first"):
        r.warm_start(residuals)


def test_hundreds_of_overlapping_overrides_give_the_least_move(rng):
    h = retail(14)
    base, _, outcome = stream(h, 6)
    f, goal = cc.reconcile(base, h, "wls_var", outcome - base), h.aggregate(rng.normal(50, 3, (6, len(h.leaves))))
    held = rng.random(goal.shape) < 0.3
    held[:, h.leaf_positions] = False
    assert held.sum() > 200
    result = f.overridden(np.where(held, goal, np.nan)).mean
    for row, own in enumerate(held):
        deviations = np.sqrt(f.variance[row, h.leaf_positions])
        moves = np.linalg.lstsq(h.summing_matrix[own].toarray() * deviations, (goal - f.mean)[row, own])[0]
        assert_close(result[row], f.mean[row] + h.aggregate(moves * deviations))


def test_an_override_moves_the_leaves_under_it_by_their_variances():
    base, observed, _ = stream(TREE, 30)
    f, values = cc.OnlineReconciler(TREE).run(base, observed), np.full((30, 8), np.nan)
    values[20, [1, 3]], values[0, 0] = (200, 10), 300
    held = f.overridden(values)
    assert_coherent(TREE, held.mean)
    assert_allclose(held.mean[~np.isnan(values)], [300, 200, 10])
    moves = held.mean - f.mean
    assert_allclose(moves[20, 4] / moves[20, 5], f.variance[20, 4] / f.variance[20, 5])
    assert not np.r_[moves[20, 6:], moves[1:20].ravel()].any()
    assert_close(held.quantile(0.9) - held.mean, f.quantile(0.9) - f.mean)
    values[20, 4:6] = 1
    with pytest.raises(ValueError, match="'east' cannot be 200"):
        f.overridden(values)


def test_fixed_nodes_keep_their_forecasts_and_teach_nothing():
    base, observed, _ = stream(TREE, 60)
    base, observed = base - TREE.aggregate(np.full(5, 47)), np.maximum(observed - 47, 0)
    base[:, 0], base[9, 0], base[12, 7] = abs(base[:, 0]) / 4, np.nan, np.nan
    fixed, free = (cc.OnlineReconciler(TREE, nonnegative=True, fixed=nodes) for nodes in (["total"], None))
    f, _ = fixed.run(base, observed), free.run(base, observed)
    assert_allclose(np.delete(f.mean[:, 0], [9, 12]), np.delete(base[:, 0], [9, 12]))
    assert_coherent(TREE, np.delete(f.mean, 12, axis=0))
    assert np.nanmin(f.mean) == 0
    assert_array_equal(fixed.weights().theta, free.weights().theta)
