import json

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import cohercast as cc
from benches.synthetic import DAY, TREE, stream
from cohercast.evaluation.accuracy import crps


def benchmark(seed=0, windows=3000, length=24):
    """Overlapping windows of two channels whose cycle comes and goes, and two forecasters."""
    rng, t = np.random.default_rng(seed), np.arange(windows + 2 * length - 1)[:, None]
    signal = 3 * np.sin(2 * np.pi * t / 8) * np.sin(t / 90 + [0, 1]) ** 2
    views = [sliding_window_view(v, 2 * length, axis=0) for v in (signal + rng.normal(size=signal.shape), signal)]
    history, actual = views[0][..., :length].copy(), views[0][..., length:].copy()
    return history, actual, {"oracle": views[1][..., length:].copy(), "naive": history.copy()}


def summarise(history, actual, models, **options):
    summary = cc.Summary()
    summary.update(history, actual, models, axis=-1, bands=3, **options)
    return summary


def test_tables_equal_direct_computation():
    history, actual, models = benchmark()
    history[5, 0, 0], actual[6, 0], history[7, 0], models["naive"][8, 0, 0] = np.nan, 1.0, 2.0, np.nan
    summary, s = summarise(history, actual, models), cc.score(history, actual, models, axis=-1, bands=3)
    assert summary.counts() == {"instances": 6000, "with_gaps": 1, "flat_futures": 1, "flat_histories": 1}
    differenced = cc.score(history, actual, axis=-1, difference=True, segment=8).adjusted_share
    expected = [s.scp, s.coherent_share, s.adjusted_share, differenced, s.mse_bound, s.variance]
    assert_allclose(summary.overall()["mean"], np.nanmean(expected, axis=(1, 2)))

    naive, row = s.models["naive"], summary.models().rows()[1]
    known = ~np.isnan(naive.nmse)
    power = s.variance[known]
    assert row["missing"] == 1
    assert_allclose([row["mse"], row["lur"]], [np.nanmean(naive.mse), np.nanmean(naive.lur)])
    assert_allclose(row["pooled_lur"], naive.used_share[known] @ power / (s.coherent_share[known] @ power))
    assert_allclose(row["bias_error"] + row["gain_phase_error"] + row["incoherent_error"], row["mse"])
    assert_allclose(row["under_bound"], (naive.mse < s.mse_bound)[~np.isnan(naive.mse)].mean())
    assert_allclose(row["nmse"], np.nansum(naive.mse) / s.variance[~np.isnan(naive.mse)].sum())
    ranked = scipy.stats.spearmanr(s.scp[known], naive.nmse[known]).statistic
    assert summary.correlations()["scp_nmse"][1] == pytest.approx(ranked, abs=0.02)  # from a sample of them
    assert_allclose(
        summary.bands()["pooled_lur"][1],
        naive.band_used[known][:, 0] @ power / (s.band_predictable[known][:, 0] @ power),
    )
    hard = (s.scp >= 0.2) & (s.scp < 0.4)
    assert_allclose(summary.strata("scp")["mse"][3], np.nanmean(naive.mse[hard]))
    assert summary.difference("oracle", "naive", stratum=1)[2] < 0


def test_batches_merges_and_files_change_nothing(tmp_path):
    history, actual, models = benchmark()
    whole, running, parts = summarise(history, actual, models), cc.Summary(), []
    for part in (slice(0, 7), slice(7, 1900), slice(1900, None)):
        batch = history[part], actual[part], {name: values[part] for name, values in models.items()}
        running.update(*batch, axis=-1, bands=3)
        parts.append(summarise(*batch, start=part.start))
    whole.save(tmp_path / "result.json")
    assert json.loads((tmp_path / "result.json").read_text())["models"][0]["mse"] == whole.models()["mse"][0]
    for other in (running, parts[2] + parts[0] + parts[1], cc.Summary.load(tmp_path / "result.json")):
        for name in ("mse", "mse_lower", "pooled_lur_upper"):
            assert_allclose(other.models()[name], whole.models()[name], rtol=1e-10)
        assert repr(other) == repr(whole)
        assert_allclose(cc.compare(whole, other).table["change_%"], 0, atol=1e-9)
    with pytest.raises(ValueError, match="segment=8"):
        whole.merge(summarise(history, actual, models, segment=6))


def test_intervals_cover_although_windows_overlap():
    hits = 0
    for seed in range(150):
        history, actual, models = benchmark(seed, windows=1500)
        summary = cc.Summary()
        summary.add(cc.score(history, actual, models["oracle"], axis=-1))
        row = summary.models(0.9).rows()[0]
        hits += row["mse_lower"] < 1 < row["mse_upper"]
    assert 0.84 < hits / 150 < 0.97


def test_drift_finds_when_and_where_a_cycle_stops(rng):
    series = rng.normal(size=(2191, 2)) + 4 * np.sin(np.arange(2191))[:, None]
    series[1100:, 1] = rng.normal(size=1091)
    table = cc.drift(cc.scan(series, 96), every=1000, channels=["steady", "stops"])
    assert table["channel"][table["adjusted_share"] < 0.3].tolist() == ["stops"]
    assert table["origin"][table["adjusted_share"] < 0.3].tolist() == [1000]


@pytest.mark.parametrize("freedom", [3.0, 20.0, np.inf])
def test_mean_crps_equals_its_definition(freedom):
    law, outcomes = scipy.stats.t(freedom), 0.3 + 1.2 * scipy.stats.norm.ppf((np.arange(500) + 0.5) / 500)
    x = np.linspace(-60, 60, 24_001)
    exact = np.mean([scipy.integrate.trapezoid((cdf - (x >= y)) ** 2, x) for cdf in [law.cdf(x)] for y in outcomes])
    assert crps(outcomes, lambda q: np.full(500, law.ppf(q))).mean() == pytest.approx(exact, rel=2e-3)


def test_evaluate_takes_crps_from_the_forecasts_own_quantiles():
    base, observed, outcome = stream(TREE, 1500)
    f, q = cc.OnlineReconciler(TREE).run(base, observed), (np.arange(400) + 0.5) / 400
    errors = (outcome - f.quantile(q))[:, 100:, 0]
    table = cc.evaluate(f, base, outcome, skip=100, base_variance=np.full(8, 4.0))
    assert table["crps_after"][0] == pytest.approx(2 * np.mean(errors * (q[:, None] - (errors < 0))), rel=3e-3)
    z, normal = (outcome - base)[100:, 0] / 2, scipy.stats.norm
    gaussian = 2 * np.mean(z * (2 * normal.cdf(z) - 1) + 2 * normal.pdf(z) - np.pi**-0.5)
    assert table["crps_before"][0] == pytest.approx(gaussian, rel=3e-3)


def test_the_table_by_level():
    base, observed, outcome = stream(TREE, 1000)
    f = cc.OnlineReconciler(TREE).run(base, observed)
    row = cc.evaluate(f, base, outcome, skip=200, length=48).rows()[1]
    actual, before, after = (values[200:, 1:3] for values in (outcome, base, f.mean))
    lower, upper = (limit[200:, 1:3] for limit in f.interval(0.9))
    assert row["rrmse"] == pytest.approx(100 - 100 * np.linalg.norm(actual - after) / np.linalg.norm(actual - before))
    assert row["coverage_after"] == pytest.approx(((lower <= actual) & (actual <= upper)).mean())
    assert row["coverage_before"] == pytest.approx(0.9, abs=0.03)
    assert row["crps_after"] < row["crps_before"]
    windows, forecasts = actual[:768].reshape(16, 48, 2), after[:768].reshape(16, 48, 2)
    s = cc.score(windows[:-1], windows[1:], forecasts[1:], axis=1)
    assert row["scp"] == pytest.approx(s.scp.mean())
    assert row["lur_after"] == pytest.approx(np.average(s.lur, weights=s.coherent_share * s.variance))


def test_rrmse_by_horizon_follows_temporal_blocks():
    base, observed, outcome = stream(DAY, 200)
    f = cc.OnlineReconciler(DAY).run(base, observed)
    table = cc.rrmse_by_horizon(f, base, outcome)
    assert table["horizon"][:8].tolist() == [24, 12, 24, 6, 12, 18, 24, 1]
    assert_allclose(
        table["rrmse"], 100 - 100 * np.linalg.norm(outcome - f.mean, axis=0) / np.linalg.norm(outcome - base, axis=0)
    )


def test_models_are_compared_only_where_both_forecast():
    history, actual, models = benchmark()
    partial = models["naive"].copy()
    partial[:1500] = np.nan
    assert summarise(history, actual, {"a": models["naive"], "b": partial}).difference("a", "b")[0] == 0


def test_a_summary_knows_a_scans_axis_and_stride(rng):
    series = rng.normal(size=(5000, 2))
    expected, summary = cc.Summary(stride=48), cc.Summary()
    expected.add(cc.scan(series, 48, stride=48))
    summary.add(cc.scan(series.T, 48, axis=1, stride=48))
    assert_allclose(summary.overall()["lower"], expected.overall()["lower"], rtol=0.02)
    assert not np.isnan(summary.overall()["lower"][0])
