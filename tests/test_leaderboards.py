"""Metrics against other libraries, frames of mixed shapes, leaderboards, and their commands and reports."""

import json
import re
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import scoringrules
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from utilsforecast import losses

import cohercast as cc
from benches.synthetic import TREE, cross_validation

LEVELS = np.array([0.05, 0.25, 0.75, 0.95])
BOUNDS = ["m-lo-90", "m-lo-50", "m-hi-50", "m-hi-90"]


def competition(seed=0, horizons=(6, 8, 18), count=30, skill=0.5):
    """(test, train): series with their own unit, length and horizon, and no cutoff column."""
    rng, test, train = np.random.default_rng(seed), [], []
    for i in range(count):
        length, horizon, unit = rng.integers(5, 70), horizons[i % len(horizons)], 10 ** rng.uniform(-2, 4)
        rows = pd.DataFrame({"unique_id": f"s{i}", "ds": np.arange(length + horizon)})
        rows["y"] = unit * (9 + rng.normal(size=len(rows)))
        train.append(rows[:length])
        errors = unit * rng.normal(size=(2, horizon))
        test.append(
            rows[length:].assign(naive=rows["y"][length:] + errors[0], m=rows["y"][length:] + skill * errors[1])
        )
    return pd.concat(test), pd.concat(train)


def with_bounds(cv):
    return cv.assign(**{name: cv["m"] + z for name, z in zip(BOUNDS, scipy.stats.norm.ppf(LEVELS), strict=True)})


def peer_metrics(cv, train):
    """Each metric of the model m, by series and cutoff."""
    scaled = {"seasonality": 4, "train_df": train}
    functions = {name: getattr(losses, name) for name in ("mse", "mae", "rmse", "wape")}
    functions |= {name: partial(getattr(losses, name), **scaled) for name in ("mase", "rmsse")}
    functions |= {f"coverage_{level}": partial(losses.coverage, level=level) for level in (50, 90)}
    frames = {name: function(cv, ["m"]) for name, function in functions.items()}
    frames["pinball"] = losses.mqloss(cv, {"m": BOUNDS}, LEVELS)
    keys, y, alpha = ["unique_id", "cutoff"], cv["y"].to_numpy(), np.array([0.1, 0.5])
    lower, upper = cv[BOUNDS[:2]].to_numpy(), cv[BOUNDS[:1:-1]].to_numpy()
    intervals = scoringrules.interval_score(y, lower, upper, alpha) @ (alpha / 2)
    median = scoringrules.quantile_score(y, cv["m"].to_numpy(), 0.5)
    frames["wis"] = cv.assign(m=(median + intervals) / 2.5).groupby(keys, as_index=False)["m"].mean()
    return pd.DataFrame({name: frame.set_index(keys)["m"] for name, frame in frames.items()})


def test_metrics_equal_those_of_utilsforecast_and_scoringrules():
    cv, series = cross_validation(TREE, 6, 9, 5)
    cv = with_bounds(cv)
    expected = peer_metrics(cv, series)
    ours = cc.frames.summarize(cv, series, season=4).metrics().rows()[0]
    assert_allclose([ours[name] for name in expected], expected.mean())

    by_level = cc.frames.evaluate(cv, TREE, series, season=4).set_index(["level", "metric"])["m"]
    for level, nodes in {**TREE.levels, "overall": TREE.nodes}.items():
        assert_allclose(by_level[str(level)][expected.columns], expected.loc[list(nodes)].mean())

    last = cv[cv["cutoff"] == cv["cutoff"].max()]
    arrays = {name: last[name].to_numpy().reshape(8, 9) for name in ("y", "m", *BOUNDS)}
    summary, bounds = cc.Summary(season=4), dict(zip(LEVELS, map(arrays.get, BOUNDS), strict=True))
    summary.update(series["y"].to_numpy().reshape(8, -1)[:, :-9], arrays["y"], arrays["m"], quantiles=bounds)
    assert_allclose([summary.metrics()[name][0] for name in expected], peer_metrics(last, series).mean())


def test_every_method_is_evaluated_on_shared_rows():
    cv, series = cross_validation(TREE, 4, 3)
    methods, middle = ["ols", "middle_out"], list(TREE.levels)[1]
    both = cc.frames.reconcile(cv, TREE, method=methods, middle_level=middle)
    assert_allclose(both["m/ols"], cc.frames.reconcile(cv, TREE, method="ols")["m/ols"])
    both.loc[both["unique_id"] == "a", "m/ols"] = np.nan
    with pytest.warns(UserWarning, match="m/ols lacks 4"):
        table = cc.frames.evaluate(both, TREE, metrics=["mae"])
    assert list(table) == ["level", "metric", "m", "m/ols", "m/middle_out"]
    assert table["m"].iloc[-1] == pytest.approx((cv["y"] - cv["m"])[cv["unique_id"] != "a"].abs().mean())
    with pytest.raises(ValueError, match="mase needs train"):
        cc.frames.evaluate(cv, TREE, metrics=["mase"])
    assert "mase" in cc.frames.evaluate(cv, TREE, series, season=1)["metric"].tolist()


def test_every_row_of_mixed_horizons_and_short_histories_is_scored():
    test, train = competition()
    summary, scores = cc.frames.summarize(test, train), cc.frames.score(test, train).set_index("unique_id")
    errors = ((test["y"] - test["m"]) ** 2).groupby(test["unique_id"]).mean()
    assert_allclose(scores["m-mse"][errors.index], errors)
    assert (scores["cutoff"][errors.index] == train.groupby("unique_id")["ds"].max()).all()
    assert 0 < scores["scp"].isna().sum() == summary.counts()["with_gaps"]
    worst = summary.series().rows()[0]
    history, actual = (rows["y"][rows["unique_id"] == worst["series"]] for rows in (train, test))
    assert worst["reference_error"] == pytest.approx(cc.reference_error(history, actual))
    zeroed = test.assign(m=test["m"].where(test.groupby("unique_id").cumcount() < 8, 0))
    assert "horizon 9-16" in cc.compare(summary, cc.frames.summarize(zeroed, train)).table["where"]
    assert not cc.compare(summary, cc.frames.summarize(zeroed, train)).passed


def test_memory_follows_the_rows_and_not_the_calendar(rng):
    series, step = np.divmod(np.arange(60_000), 20)
    rows = pd.DataFrame({"unique_id": series, "ds": 20 * series + step, "y": rng.normal(size=60_000), "m": 0.0})
    tracemalloc.start()
    summaries = cc.frames.summarize(rows[step >= 14], rows[step < 14]), cc.frames.summarize(rows, horizon=10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6  # a panel of all series and times would take 1.4 GB
    assert [summary.counts()["instances"] for summary in summaries] == [3000, 3000]


def test_the_gate_names_series_and_dates():
    cv, series = cross_validation(TREE, 60, 12, 12)
    spoiled = cv["m"] + 9 * (cv["cutoff"] == "2024-01-11 11:00") + (cv["unique_id"] == "east")
    result = cc.compare(*(cc.frames.summarize(frame, series) for frame in (cv, cv.assign(m=spoiled))))
    assert {"series east", "time at 2024-01-11 11:00"} <= set(result.table["where"])


def test_skill_and_win_rate_follow_their_definitions():
    frames = [competition(seed, (seed + 1,), skill=skill) for seed, skill in enumerate([0.5, 1.3, 1e-4, 0.8, 0.9, 0.7])]
    tasks = {f"t{i}": cc.frames.summarize(test.assign(twin=test["m"]), train) for i, (test, train) in enumerate(frames)}
    tasks["partial"] = cc.frames.summarize(*frames[0])
    board = cc.leaderboard(tasks, baseline="naive")
    mase = np.array([losses.mase(test, ["m", "naive"], 1, train)[["m", "naive"]].mean() for test, train in frames])
    relative = np.clip(mase[:, 0] / mase[:, 1], 0.01, 100)
    best = board.table.rows()[0]
    assert best["skill_score"] == pytest.approx(1 - scipy.stats.gmean(relative))
    assert best["win_rate"] == pytest.approx(((relative < 1).mean() + 0.5) / 2)
    limits = scipy.stats.bootstrap((relative,), scipy.stats.gmean, method="percentile", random_state=0)
    assert_allclose(
        [1 - best["skill_score_upper"], 1 - best["skill_score_lower"]], limits.confidence_interval, atol=0.04
    )
    assert board.notes == ("partial is left out: it has no mase of twin.",)
    assert board.by_difficulty["difficulty"][0] == "4 and over"
    with pytest.raises(ValueError, match="baseline must be one of 'naive', 'm', 'twin'"):
        cc.leaderboard(tasks, baseline="other")


def test_several_files_make_a_leaderboard(run, tmp_path):
    tasks = {}
    for seed, name in enumerate("ab"):
        test, train = competition(seed)
        test.to_csv(f"{name}.csv", index=False)
        train.to_csv(f"{name}_train.csv", index=False)
        tasks[name] = cc.frames.summarize(test, train, bands=3)
        run(f"score {name}.csv --series {name}_train.csv --json {name}.json")
    board = cc.leaderboard(tasks)
    printed = run("score a.csv b.csv --series a_train.csv --series b_train.csv --json all.json --report all.html")
    assert run("score a.json b.json") == f"{board}\n"
    assert printed == f"{board}\ncohercast: models 'naive', 'm'\n"
    assert board.by_band["band"].tolist()[::2] == ["low", "mid", "high", "level"]
    assert json.loads((tmp_path / "all.json").read_text())["table"][0]["model"] == "m"
    assert "m ranks first" in (tmp_path / "all.html").read_text()
    assert "Passed" in run("compare a.json a.json a.json --metric mase")
    assert "one task" in run("score a.json b.json --instances x.parquet", 2)


def test_hubverse_files_and_rows_by_model_equal_columns_by_model(run, tmp_path):
    h = cc.Hierarchy.from_edges({"US": ["01", "02"]})
    cv, series = cross_validation(h, 5, 3)
    cv = cv.assign(
        **{
            f"{team}-q-{q}": cv["m"] + spread * (q - 50)
            for team, spread in (("a-x", 0.03), ("b-y", 0.1))
            for q in (10, 50, 90)
        }
    ).drop(columns="m")
    series.rename(columns={"unique_id": "location", "ds": "date", "y": "value"}).to_csv("truth.csv", index=False)
    rows = cv.drop(columns="y").melt(["unique_id", "ds", "cutoff"])
    rows[["model", "level"]] = rows.pop("variable").str.split("-q-", expand=True)
    rows["level"] = rows["level"].astype(float) / 100
    hub = rows.assign(cutoff=rows["cutoff"] + pd.Timedelta("1h"), target="cases", output_type="quantile")
    hub = pd.concat([hub, hub[:1].assign(output_type="pmf", level="increase"), hub[:1].assign(target="peak", ds=None)])
    hub = hub.set_axis(
        ["location", "target_end_date", "reference_date", "value", "model", "output_type_id", "target", "output_type"],
        axis=1,
    )
    for team, own in hub.groupby("model"):
        (tmp_path / "hub" / team).mkdir(parents=True)
        own.drop(columns="model").to_csv(f"hub/{team}/2024-01-01-{team}.csv", index=False)
    stacked = rows.pivot(index=["unique_id", "ds", "cutoff", "model"], columns="level", values="value")
    expected = repr(cc.frames.summarize(cv, series).metrics())
    assert "coverage_80" in expected
    assert repr(cc.frames.summarize(stacked.add_prefix("q").reset_index(), series).metrics()) == expected
    printed = run("score hub --series truth.csv --json hub.json")
    assert repr(cc.Summary.load("hub.json").metrics()) == expected
    assert "no quantiles for a date are left out: 2" in printed
    pd.read_csv("truth.csv", dtype=str).assign(target="deaths").to_csv("deaths.csv", index=False)
    assert "no outcomes of 'cases'" in run("score hub --series deaths.csv", 2)
    assert "--series" in run("score hub", 2)

    hub = hub.rename(columns={"model": "model_id"})
    hub.to_csv("resaved.csv", index=False, date_format="%d %b %Y %H:%M")
    run("score resaved.csv --series truth.csv --json hub.json")
    assert repr(cc.Summary.load("hub.json").metrics()) == expected
    hub.assign(model_id=["A-X", *hub["model_id"][1:]]).to_csv("slip.csv", index=False)
    assert "the models 'A-X' and 'a-x'" in run("score slip.csv --series truth.csv", 2)
    hub.assign(target=[None, *hub["target"][1:]]).to_csv("slip.csv", index=False)
    assert "column 'target', row 2 is empty" in run("score slip.csv --series truth.csv", 2)


def test_a_slip_in_a_name_of_the_series_is_refused_but_a_like_named_series_is_not():
    cv, series = cross_validation(cc.Hierarchy.from_edges({"US": ["01", "02"]}), 2, 3)
    both = pd.concat([series, series[series["unique_id"] == "US"].assign(unique_id="us", y=0.0)])
    pd.testing.assert_frame_equal(cc.frames.score(cv, both), cc.frames.score(cv, series))
    series.loc[0, "unique_id"] = "us"
    with pytest.raises(ValueError, match="row 0: 'us' has only times that 'US' lacks"):
        cc.frames.score(cv, series)


def test_the_other_columns_beside_a_target_column_are_its_models(run, rng):
    wide = pd.DataFrame(rng.normal(size=(96, 3)), pd.date_range("2024-01-01", periods=96, freq="h"), ["Real", "a", "b"])
    wide.to_csv("wide.csv")
    run("score wide.csv --target-column Real --horizon 24 --stride 24 --json r.json")
    assert_allclose(
        cc.Summary.load("r.json").models()["mse"], (wide[["a", "b"]].sub(wide["Real"], axis=0)[24:] ** 2).mean()
    )


def test_result_folders_are_scored_on_the_windows_that_they_share(run, rng, tmp_path):
    true = sliding_window_view(rng.normal(size=(200, 2)), 12, axis=0).swapaxes(1, 2)
    for name, predicted in (("whole", true + 1), ("short", true[:160] + 2)):
        (tmp_path / name).mkdir()
        np.save(f"{name}/pred.npy", predicted)
    np.save("whole/true.npy", true)
    assert "the first 160" in run("score short whole --json r.json")
    assert_allclose(cc.Summary.load("r.json").models()["mse"], [4, 1])
    assert "short has no true.npy" in run("score short", 2)


@pytest.mark.parametrize(("horizon", "pictures"), [(3, 1), (12, 3)])
def test_a_report_names_the_worst_series_and_has_nothing_empty(horizon, pictures):
    summary = cc.frames.summarize(*competition(horizons=(horizon,)), bands=3)
    page = cc.report.scoring_page(summary)
    assert page.count("<img") == pictures
    assert f"<td>{summary.series()['series'][0]}</td>" in page
    for table in re.findall("<table>(.*?)</table>", page):
        cells = np.array([re.findall("<td>(.*?)</td>", row) for row in table.split("<tr>")[2:]])
        assert (cells != "-").any(axis=0).all()
