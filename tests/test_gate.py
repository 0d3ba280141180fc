from pathlib import Path

import numpy as np
import pytest

import cohercast as cc
from benches import gate_trials
from tests.test_evaluation import benchmark, summarise

FIXTURES = Path(__file__).parent / "fixtures"


def worse(before, after, **options):
    return [row["where"] for row in cc.compare(before, after, **options).table.rows() if row["verdict"] == "worse"]


def panel(rng, windows=1, series=1000, horizon=12):
    """Noise in units from 0.001 to 1,000, and a function from forecasts, in units of 1, to their summary."""
    units = 10 ** rng.uniform(-3, 3, (series, 1))
    history, actual = (units * (5 + rng.normal(size=(windows, series, length))) for length in (36, horizon))

    def summary_of(forecast=0.0, spread=0.5, width=None):
        mean = units * (5 + forecast + spread * rng.normal(size=actual.shape))
        bounds = width and {0.1: mean - width * units, 0.9: mean + width * units}
        summary = cc.Summary(stride=horizon)
        summary.update(history, actual, mean, axis=-1, bands=3, quantiles=bounds)
        return summary

    return summary_of


def test_it_says_where_a_model_got_worse(rng):
    history, actual, models = benchmark()
    good = models["oracle"]
    before = summarise(history, actual, {"m": good})

    def of(forecast, name="m"):
        return worse(before, summarise(history, actual, {name: forecast}))

    assert of(good) == of(good + 0.02 * rng.normal(size=good.shape)) == []
    assert of(good + 0.08 * (-1) ** np.arange(24)) == ["band high"]
    assert of(good + 0.3 * (np.arange(24) == 1)) == ["horizon 2"]
    biased = of(actual + 0.95 * (good - actual) + 0.5)
    assert {"overall", "level"} <= set(biased)
    assert not [where for where in biased if where.startswith("band")]
    hard = (cc.reference_error(history, actual, axis=-1) / actual.var(axis=-1) >= 1.5)[..., None]
    assert "difficulty 1.5 to 4" in of(np.where(hard, good + 0.3, actual + 0.8 * (good - actual)))
    assert "series 1" in of(actual + (good - actual) * np.array([[0.9], [1.05]]))
    assert of(np.where(hard, np.nan, good))[0] == "instances forecast"
    assert of(good, "renamed") == ["absent from the new run"]
    ruined = good.copy()
    ruined[-20:] = 30
    assert {"overall", "time around 2990"} <= set(of(ruined))


def test_other_data_or_settings_are_refused():
    history, actual, models = benchmark(windows=100)
    before = summarise(history, actual, models)
    with pytest.raises(ValueError, match="data differ"):
        cc.compare(before, summarise(history, actual * 1.001, models))
    with pytest.raises(ValueError, match="segment was 8"):
        cc.compare(before, summarise(history, actual, models, segment=6))
    with pytest.raises(ValueError, match="do not all hold wis"):
        cc.compare(before, before, metric="wis")


@pytest.mark.parametrize(("windows", "series", "horizon"), [(1, 1000, 12), (1, 1000, 1), (300, 3, 6)])
def test_equally_good_models_pass_and_a_small_rise_fails(windows, series, horizon, rng):
    summary_of = panel(rng, windows, series, horizon)
    assert sum(cc.compare(summary_of(), summary_of()).passed for _ in range(40)) >= 36
    assert worse(summary_of(), summary_of(spread=0.75))[0] == "overall"


def test_errors_that_all_series_share_are_no_evidence(rng):
    summary_of = panel(rng, 30, 60, 4)
    runs = [summary_of(0.5 * rng.normal(size=(30, 1, 1))) for _ in range(60)]
    assert sum(cc.compare(*pair).passed for pair in zip(runs[::2], runs[1::2], strict=True)) >= 26


def test_several_baselines_allow_for_what_a_seed_changes(rng):
    summary_of = panel(rng, series=400)
    runs = [summary_of(spread=rng.normal(0.6, 0.05)) for _ in range(45)]
    assert sum(cc.compare(runs[i], runs[i + 5]).passed for i in range(40)) <= 33
    assert sum(cc.compare(runs[i : i + 5], runs[i + 5]).passed for i in range(40)) >= 36
    assert not cc.compare(runs[:5], summary_of(spread=1.2)).passed


@pytest.mark.parametrize("metric", ["mse", "mae", "rmse", "mase", "rmsse", "wape", "pinball", "wis"])
def test_each_metric_catches_a_few_ruined_series(metric, rng):
    summary_of, ruined = panel(rng), np.zeros((1000, 1))
    ruined[[7, 500]] = -5
    before = summary_of(width=1.4)
    assert {"series 7", "series 500"} <= set(worse(before, summary_of(ruined, width=1.4), metric=metric))
    assert cc.compare(before, summary_of(spread=0.4, width=1.4), metric=metric).passed


def test_one_blow_up_among_noisy_series_fails_only_if_it_lasts_or_doubles_the_error(rng):
    once, often, spike = panel(rng), panel(rng, 10, 100), 5.0 * (np.arange(1000) == 7)[:, None]
    result = cc.compare(once(), once(spike))
    assert result.passed
    assert "series 7" in result.notes[0]
    assert "series 7" in worse(once(spread=0), once(spike, spread=0))
    assert "series 7" in worse(once(), once(20 * spike))
    assert "series 7" in worse(often(), often(spike[:100] / 2))


def test_coverage_is_worse_when_further_from_its_level_either_way(rng):
    summary_of = panel(rng)
    right, narrow, wide = (summary_of(spread=0, width=width) for width in (1.28, 1.1, 1.6))
    assert worse(right, narrow, metric="coverage") == worse(right, wide, metric="coverage") == ["80% interval"]
    assert cc.compare(wide, right, metric="coverage").table["verdict"].tolist() == ["better"]


@pytest.mark.parametrize("shape", [(1, 1000), (1000,), (5000,), (50, 20)])
def test_zeroed_forecasts_of_series_in_small_units_fail(shape, rng):
    small = (np.arange(shape[-1]) % 2 == 0)[:, None]
    history, actual, forecast = (5 + rng.normal(size=(3, *shape, 12))) * np.where(small, 1e-4, 1)
    assert worse(*(summarise(history, actual, f) for f in (forecast, forecast * ~small)))[0] == "overall"


def test_forecasting_only_zeros_for_rare_events_fails(rng):
    rate = rng.uniform(0.05, 0.4, (1, 3000, 1))
    history, actual = rng.poisson(rate, (1, 3000, 60)), rng.poisson(rate)
    assert worse(*(summarise(history, actual, forecast) for forecast in (rate, 0 * rate)))[0] == "overall"


def test_a_stratum_of_two_instances_is_skipped_and_named(rng):
    history, actual, forecast = rng.normal(size=(3, 1, 600, 12))
    history[0, :2, 0] = 99
    runs = [cc.Summary(difficulty=lambda past, _: past[:, 0], strata=[50]) for _ in range(2)]
    runs[0].update(history, actual, forecast, axis=-1)
    forecast[0, :2] = actual[0, :2] + 1.2 * (forecast - actual)[0, :2]
    runs[1].update(history, actual, forecast, axis=-1)
    result = cc.compare(*runs)
    assert result.passed
    assert "Too small to test for forecast: difficulty 50 and over." in result.notes


def test_one_instance_is_judged_by_the_tolerance_alone(rng):
    history, actual = rng.normal(size=(2, 12))
    result = cc.compare(*(summarise(history, actual, actual + error) for error in (1, 1.1)))
    assert not result.passed
    assert "tolerance alone" in repr(result)


def test_a_version_1_result_is_still_a_baseline_and_can_grow():
    def run(error, summary, changed=0):  # the file was made by this, with an error of 1
        history, actual, noise = np.random.default_rng(1).normal(size=(3, 300, 2, 12))
        actual[:changed] += 1
        summary.update(history, actual, {"m": actual + error * noise}, axis=-1, bands=2)
        return summary

    old = cc.Summary.load(FIXTURES / "baseline.v1.json")
    same = cc.compare(old, run(1, cc.Summary(24, 1, season=4)))
    assert same.table["verdict"].tolist() == ["same"] * 3
    assert "version 1" in same.notes[0]
    assert worse(old, run(1.05, cc.Summary(24, 1, "scp"))) == ["overall", "SCP 0-1", "band 0-0.25", "band 0.25-0.5"]
    assert "differ for 4.0%" in cc.compare(old, run(1, cc.Summary(24), 10)).notes[1]
    with pytest.raises(ValueError, match="data differ"):
        cc.compare(old, run(1, cc.Summary(24), 200))
    mse = old.models()["mse"][0]
    assert run(2, old).models()["mse"][0] == pytest.approx(2.5 * mse)


def test_names_stay_text_in_markdown():
    history, actual, models = benchmark(windows=100)
    summary = summarise(history, actual, {"<b>|[x](y)\n*@me": models["naive"]})
    text = cc.compare(summary, summary).to_markdown()
    assert not set("<>[]*@") & set(text)
    assert {line.count("|") for line in text.splitlines() if line.startswith("|")} == {8}


def test_published_networks_on_real_prices(data):
    def scenario(rng, rise):
        return gate_trials.prices(rng, rise, data / "prices_de.csv.gz")

    assert gate_trials.failures(scenario, 0, 30) <= 0.1
    assert gate_trials.failures(scenario, 0.1, 10) >= 0.8
