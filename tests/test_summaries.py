"""Strata, shared instances, odd lengths and hard inputs of a summary."""

import pickle

import dask.array as da
import numpy as np
import pytest
import scipy.signal
from numpy.testing import assert_allclose

import cohercast as cc


def summary_of(history, actual, forecast=None, quantiles=None, **settings):
    summary = cc.Summary(**settings)
    summary.update(history, actual, forecast, axis=-1, quantiles=quantiles, bands=3)
    return summary


def test_strata_follow_the_reference_error_or_the_users_own_score(rng):
    series = rng.normal(size=(900, 60)) + rng.uniform(0, 4, (900, 1)) * np.sin(np.arange(60) * np.pi / 3)
    history, actual = np.hsplit(series, [48])
    errors = (actual**2).mean(axis=1)
    difficulty = cc.reference_error(history, actual, 6) / actual.var(axis=1)
    table = summary_of(history, actual, 0 * actual, season=6, strata=[0.5, 1]).strata()
    groups = [difficulty >= 1, (difficulty >= 0.5) & (difficulty < 1), difficulty < 0.5]
    assert table["difficulty"].tolist() == ["1 and over", "0.5 to 1", "under 0.5"]
    assert_allclose(table["mse"], [errors[group].mean() for group in groups])
    own = summary_of(history, actual, 0 * actual, difficulty=lambda past, _: past[:, -1], strata=[0])
    assert own.strata()["instances"].tolist() == [(history[:, -1] >= 0).sum(), (history[:, -1] < 0).sum()]
    with pytest.raises(ValueError, match="difficulty='own'"):
        own.merge(summary_of(history, actual, 0 * actual, strata=[0]))


def test_on_random_walks_only_the_strata_of_scp_prefer_the_mean_to_the_last_value(rng):
    history, actual = np.hsplit(rng.normal(size=(20_000, 48)).cumsum(axis=1), 2)
    models = {"last": history[:, -1:] + 0 * actual, "mean": history.mean(axis=1, keepdims=True) + 0 * actual}
    by_scp, default = (summary_of(history, actual, models, stride=48, **s) for s in ({"difficulty": "scp"}, {}))
    assert by_scp.difference("last", "mean", stratum=2)[1] > 0
    assert all(default.difference("last", "mean", stratum=s)[2] < 0 for s in range(3))


def test_models_are_ranked_on_the_instances_that_they_share(rng):
    history, actual = rng.normal(size=(2, 50, 40, 12)) * np.arange(1, 41)[:, None]
    picky = 0.5 * history
    picky[:, 20:] = np.nan
    summary = summary_of(history, actual, {"picky": picky, "whole": 0 * actual}, stride=24)
    assert summary.models()["mse"][1] == pytest.approx((actual[:, :20] ** 2).mean())
    assert summary.metrics()["missing"].tolist() == [1000, 0]
    page = cc.report.scoring_page(summary)
    assert "whole has the lowest MSE" in page
    assert "picky lacks 1,000" in page


def test_quantile_metrics_use_the_instances_where_all_have_quantiles(rng):
    history, actual = rng.normal(size=(2, 100, 12)) * np.arange(1, 101)[:, None]
    patchy = np.where(np.arange(100)[:, None] < 50, history, np.nan)
    summary = summary_of(history, actual, {"a": history, "b": history}, {"a": {0.5: history}, "b": {0.5: patchy}})
    assert_allclose(summary.metrics()["pinball"], np.abs(history - actual)[:50].mean() / 2)
    assert_allclose(summary.metrics()["mae"], np.abs(history - actual).mean())
    assert summary.difference("a", "b", "pinball")[0] == 0
    assert "missing of b for 50 instances" in summary.notes()[0]


def test_a_few_nearly_flat_windows_explode_no_ratio(rng):
    history, actual, noise = rng.normal(size=(3, 20_000, 24))
    plain = summary_of(history, actual, noise)
    history[:5] *= 1e-6
    actual[:10] *= 1e-6
    spoiled = summary_of(history, actual, noise)
    for table in ("models", "metrics", "correlations"):
        for name in {"nmse", "removed_share", "pooled_lur", "relative_mse", "bound_mse"} & {
            *getattr(plain, table)().columns
        }:
            assert_allclose(getattr(spoiled, table)()[name], getattr(plain, table)()[name], rtol=0.01, atol=0.005)


def test_the_level_and_the_bands_add_up_to_the_error(rng):
    history, actual = rng.normal(size=(2, 100, 24))
    table = summary_of(history, actual, history + 2).bands()
    assert table["band"].tolist() == ["low", "mid", "high", "level"]
    assert table["error"][3] == pytest.approx(((history + 2 - actual).mean(axis=1) ** 2).mean())
    assert table["error"].sum() == pytest.approx(((history + 2 - actual) ** 2).mean())


@pytest.mark.parametrize(("length", "horizon"), [(30, 1), (30, 5), (1, 1), (3, 12), (8, 12)])
def test_any_lengths_have_errors_and_a_difficulty(length, horizon, rng):
    history, actual = rng.normal(size=(200, length)), rng.normal(size=(200, horizon))
    summary, scores = summary_of(history, actual, 0 * actual), cc.score(history, actual, 0 * actual)
    assert_allclose(scores.mse, (actual**2).mean(axis=1))
    assert summary.models()["mse"][0] == pytest.approx((actual**2).mean())
    assert summary.strata()["instances"].sum() == 200
    assert np.isnan(scores.scp).all() == np.isnan(summary.overall()["mean"][0]) == (min(length, horizon) < 6)
    assert "nan" not in repr(summary)
    assert_allclose(cc.scan(history[0].repeat(9), 2, np.zeros((9 * length - 3, 2))).mse[-1], history[0, -1] ** 2)


def test_a_summary_of_nothing_but_gaps_says_so(rng):
    summary = summary_of(np.full((9, 12), np.nan), *rng.normal(size=(2, 9, 12)))
    assert "leave 9 of the 9 instances unscored" in cc.report.scoring_page(summary)


def test_batches_may_differ_in_horizon_and_history(rng):
    summary, errors = cc.Summary(), []
    for length, horizon in ((40, 6), (9, 18), (100, 2)):
        history, actual = rng.normal(size=(50, length)), rng.normal(size=(50, horizon))
        summary.update(history, actual, 0 * actual)
        errors += list(np.abs(actual).mean(axis=1))
    assert summary.metrics()["mae"][0] == pytest.approx(np.mean(errors))


@pytest.mark.parametrize("start", [np.arange(50, dtype="u8") - np.uint64(10**9), -1, 2**63 - 1, 1.5, np.arange(49)])
def test_a_bad_start_is_an_error(start, rng):
    with pytest.raises(ValueError, match="start must be"):
        cc.Summary().add(cc.score(*rng.normal(size=(2, 50, 24))), start=start)


def test_dask_arrays_of_any_kind_read_as_the_computed_array_does(rng):
    history, actual = rng.normal(size=(2, 60, 24))
    for values in (actual.astype(object), np.ma.masked_greater(actual, 2.5)):
        lazy = da.from_array(values, (25, 24))
        assert_allclose(cc.score(history, lazy).scp.compute(), cc.score(history, values).scp)
        assert_allclose(cc.welch(history, lazy).syy, cc.welch(history, values).syy)
        assert repr(summary_of(history, lazy, history)) == repr(summary_of(history, values, history))
    with pytest.raises(TypeError, match="real numbers, not complex"):
        cc.score(history, da.from_array(actual + 1j))


def test_lazy_scores_are_added_block_by_block(rng):
    series, summaries = rng.normal(size=(900, 3)), [cc.Summary(), cc.Summary()]
    for summary, values in zip(summaries, (series, da.from_array(series, (200, 2))), strict=True):
        summary.add(cc.scan(values, 24), cc.scan(values, 24, difference=True))
    assert repr(summaries[0]) == repr(summaries[1])


def test_half_of_an_odd_segment_is_rounded_down_for_the_hop(rng):
    x, y = (v - v.mean() for v in rng.normal(size=(2, 60)))
    assert_allclose(cc.welch(x, y, segment=15).sxy, scipy.signal.csd(x, y, nperseg=15, noverlap=8, detrend=False)[1])


def test_memory_stops_growing_and_the_order_of_batches_does_not_matter(rng):
    history, actual = rng.normal(size=(2, 1200, 70, 3))
    parts = [cc.Summary() for _ in range(4)]
    for summary, (first, last) in zip(parts, [(0, 1), (1, 20), (20, 300), (300, 1200)], strict=True):
        summary.update(history[first:last], actual[first:last], history[first:last], axis=-1, start=first)
    forward, backward = sum(parts, cc.Summary()), sum(parts[::-1], cc.Summary())
    assert repr(forward) == repr(backward)
    assert_allclose(cc.compare(forward, backward).table["change_%"], 0, atol=1e-9)
    assert len(pickle.dumps(forward)) < 1.2 * len(pickle.dumps(sum(parts[:3], cc.Summary())))


def test_the_worst_series_come_first(rng):
    history, actual = rng.normal(size=(2, 30, 5, 12))
    forecast = np.zeros(actual.shape)
    forecast[:, 3] = 4
    worst = summary_of(history, actual, forecast).series().rows()[0]
    ratio = ((actual[:, 3] - 4) ** 2).mean() / cc.reference_error(history[:, 3], actual[:, 3]).mean()
    assert (worst["series"], worst["relative_mse"]) == (3, pytest.approx(ratio))
