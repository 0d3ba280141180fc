"""What happens to a job that is left running: new and retired products, overrides, warm starts, and all at once."""

import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import cohercast as cc
from benches.synthetic import TREE, cross_validation, nixtla_hierarchy
from tests.test_frames import as_array
from tests.test_live import HOUR, assert_same, batches
from tests.test_scheduled import KILLED_AT_RENAME, read

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
GROWN = cc.Hierarchy.from_edges({"total": ["east", "west"], "east": ["a", "b"], "west": ["d", "e", "f"]})


def observed_from(series, hierarchy, first):
    return series.pivot(index="ds", columns="unique_id", values="y")[list(hierarchy.leaves)].to_numpy()[first:]


def test_a_models_own_intervals_and_the_calendars_season_reach_the_reconciler():
    cv, series = cross_validation(TREE, 80, 2)
    width = 1 + cv["ds"].dt.hour / 8
    cv = cv.assign(**{"m-lo-80": cv["m"] - width, "m-hi-80": cv["m"] + 2 * width})
    result = cc.frames.reconcile_online(cv, TREE, quantiles=[0.025])
    own = {0.1: as_array(cv, "m-lo-80", 80), 0.9: as_array(cv, "m-hi-80", 80)}
    r = cc.OnlineReconciler(TREE, [1, 2], season=24)
    expected = r.run(as_array(cv, "m", 80), observed_from(series, TREE, 1)[:80], base_quantiles=own)
    assert_allclose(as_array(result, "m/online-q-2.5", 80), expected.quantile(0.025), rtol=1e-9)
    assert result["m/online-q-2.5"].notna().all()


@pytest.mark.parametrize("per_cutoff", [False, True])
def test_fitted_values_from_before_the_first_cutoff_give_a_warm_start(per_cutoff, rng, tmp_path):
    cv, series = cross_validation(TREE, 50, 3)
    cv = cv[cv["cutoff"] >= series["ds"][40]]
    fitted = series.assign(m=series["y"] + rng.normal(size=len(series)))
    r = cc.OnlineReconciler(TREE, [1, 2, 3], season=24)
    r.warm_start((fitted["y"] - fitted["m"]).to_numpy().reshape(8, -1).T[:41])
    expected = r.run(as_array(cv, "m", 12), observed_from(series, TREE, 40)[:12])
    if per_cutoff:
        fitted = pd.concat([fitted[fitted["ds"] <= cutoff].assign(cutoff=cutoff) for cutoff in cv["cutoff"].unique()])
    result = cc.frames.reconcile_online(cv, TREE, level=[80], fitted=fitted)
    assert_allclose(as_array(result, "m/online-lo-80", 12), expected.interval(0.8)[0], rtol=1e-9)
    assert result.notna().all().all()

    live, parts = cc.frames.Reconciler(TREE, [80], reach=2), []
    for i, batch in enumerate(batches(cv)):
        parts.append(live.update(batch, fitted=fitted if i in (0, 1, 7) else None))
        live.save(tmp_path / "state")
        live = cc.frames.Reconciler.load(tmp_path / "state")
    assert_same(parts, result)
    with pytest.raises(ValueError, match="'n' has no fitted values"):
        cc.frames.reconcile_online(cv.assign(n=1.0), TREE, fitted=fitted)


@pytest.mark.parametrize(("reach", "growing"), [(0, False), (0, True), (2, True), (None, False)])
def test_a_changed_hierarchy_equals_the_array_apis(reach, growing, tmp_path):
    (old, old_series), (new, new_series) = (cross_validation(h, 20, 2, seed=i) for i, h in enumerate((TREE, GROWN)))
    change = old["cutoff"].unique()[10]
    series = pd.concat([old_series[old_series["ds"] <= change], new_series[new_series["ds"] > change]])
    cv = pd.concat([old[old["cutoff"] < change], new[new["cutoff"] >= change]]).drop(columns="y")
    live, parts = cc.frames.Reconciler(TREE, [80], reach=reach), []
    for now, batch in cv.groupby("cutoff"):
        if now == change:  # first with the old nodes, by mistake
            live.update(old[old["cutoff"] == now].drop(columns="y"), series[series["ds"] <= now])
            live = live.with_hierarchy(GROWN)
        live.save(tmp_path / "state")
        live = cc.frames.Reconciler.load(tmp_path / "state")
        parts.append(live.update(cv[cv["cutoff"] <= now] if growing else batch, series[series["ds"] <= now]))

    r = cc.OnlineReconciler(TREE, [1, 2], season=24)
    r.run(as_array(old, "m", 20)[:10], observed_from(old_series, TREE, 1)[:10])
    r.observe(observed_from(old_series, TREE, 11)[0])
    r = r.with_hierarchy(GROWN)
    r.issue(as_array(new, "m", 20)[10])
    expected = r.run(as_array(new, "m", 20)[11:], observed_from(new_series, GROWN, 12)[:9])
    result = pd.concat(parts[11:]).sort_index()
    assert_allclose(as_array(result, "m/online-hi-80", 9), expected.interval(0.8)[1], rtol=1e-9)
    assert parts[10]["unique_id"].unique().tolist() == list(GROWN.nodes)
    with pytest.raises(ValueError, match="'c' is not in the hierarchy"):
        live.update(batches(old)[-1].assign(cutoff=now + HOUR, ds=lambda f: f["ds"] + HOUR))


def test_an_override_holds_at_its_times_alone_and_is_not_learned():
    cv, _ = cross_validation(TREE, 20, 3, models=["m", "n"])
    plain, when = cc.frames.reconcile_online(cv, TREE, level=[80]), cv["ds"].unique()[9]
    plan = pd.DataFrame({"unique_id": ["east", "d"], "ds": when, "plan": [200.0, 10]})
    result = cc.frames.reconcile_online(cv, TREE, level=[80], fixed=plan)
    pd.testing.assert_frame_equal(result[cv["ds"] != when], plain[cv["ds"] != when])
    for model in ("m/online", "n/online"):
        held = result[cv["ds"] == when].pivot(index="cutoff", columns="unique_id", values=model)
        assert_allclose(held[["east", "d"]], [[200, 10]] * 3)
        assert_allclose(held[list(TREE.nodes)], TREE.aggregate(held[list(TREE.leaves)]))

    cutoff = when - 2 * HOUR
    result = cc.frames.reconcile_online(cv, TREE, fixed=plan.rename(columns={"plan": "n"}).assign(cutoff=cutoff))
    moved = ~np.isclose(result[["m/online", "n/online"]], plain[["m/online", "n/online"]])
    assert not moved[:, 0].any()
    assert result[moved[:, 1]][["cutoff", "ds"]].drop_duplicates().to_numpy().tolist() == [[cutoff, when]]
    with pytest.raises(ValueError, match=r"fixed, column 'ds', row 0: .* is not a time that is forecast"):
        cc.frames.reconcile_online(cv, TREE, fixed=plan.assign(ds=when + HOUR / 2))
    with pytest.raises(ValueError, match=r"column 'plan', row 0: 'more' is not a number"):
        cc.frames.reconcile_online(cv, TREE, fixed=plan.assign(plan="more"))


def test_fixed_nodes_keep_their_base_forecasts(run):
    cv, _ = cross_validation(TREE, 10, 2)
    cv.to_csv("cv.csv", index=False)
    run("reconcile cv.csv --hierarchy tree.json --fixed east -o out.csv")
    east = cv["unique_id"] == "east"
    for result in (
        read("out.csv"),
        cc.frames.reconcile_online(cv, TREE, fixed=["east"]),
        cc.frames.Reconciler(TREE).update(cv, fixed="east"),
        cc.frames.Reconciler(TREE).update(cv, fixed=cv[east][["unique_id", "ds", "cutoff"]]),
    ):
        assert np.isclose(result["m/online"], cv["m"], rtol=1e-10).tolist() == east.tolist()


def test_groups_and_the_command_line_take_fitted_values_overrides_and_quantiles(run, rng):
    inputs = []
    for shop in range(2):
        cv, series = cross_validation(TREE, 40, 2, seed=shop)
        plan = pd.DataFrame({"unique_id": ["total"], "ds": cv["ds"].max(), "value": 300.0 + shop})
        parts = cv[cv["cutoff"] >= series["ds"][30]], series.assign(m=series["y"] + rng.normal(size=len(series))), plan
        inputs.append([part.assign(shop=shop) for part in parts])
    cv, fitted, plan = map(pd.concat, zip(*inputs, strict=True))
    result = cc.frames.reconcile_online(cv, TREE, by="shop", quantiles=[0.1], fitted=fitted, fixed=plan)
    for name, frame in zip(("cv", "fitted", "plan"), inputs[1], strict=True):
        frame.drop(columns="shop").to_csv(f"{name}.csv", index=False)
    run("reconcile cv.csv --hierarchy tree.json --fitted fitted.csv --overrides plan.csv --quantile 0.1 -o out.csv")
    assert_same([read("out.csv")], result[result["shop"] == 1])
    assert read("out.csv")["m/online"].max() == pytest.approx(301)
    assert result.notna().all().all()


DAYS, TRAIN, AHEAD = 120, 90, 7


def without(hierarchy, leaf):
    kept = [name != leaf for name in hierarchy.leaves]
    return cc.Hierarchy.from_matrix(hierarchy.aggregation_matrix[:, kept], [n for n in hierarchy.nodes if n != leaf])


class Story:
    """120 days of real page views. `days` gives each day's hierarchy, forecasts, actual values and overrides."""

    def __init__(self, leaves, full, disturbed):
        self.leaves, self.disturbed, self.dates = leaves, disturbed, leaves.index[TRAIN : TRAIN + DAYS]
        self.added, self.retired, self.late = (full.leaves[i] for i in (1, -2, 3))
        self.stages = [without(full, self.added), full, without(full, self.retired)] if disturbed else [full] * 3
        self.values = [h.aggregate(leaves[list(h.leaves)]) for h in self.stages]
        self.base = [{"m": smoothed(values, 0.3), "n": smoothed(values, 0.1)} for values in self.values]

    def days(self):
        for day, today in enumerate(self.dates):
            stage, t = int(day >= 30) + int(day >= 60), TRAIN + day
            if self.disturbed and day == 45:
                continue
            h, ahead = self.stages[stage], self.leaves.index[t + 1 : t + 1 + AHEAD]
            forecasts = pd.DataFrame(
                {"unique_id": np.tile(h.nodes, AHEAD), "ds": ahead.repeat(len(h.nodes)), "cutoff": today}
            )
            for model in ["m"] + ["n"] * (self.disturbed and day >= 50):
                forecasts[model] = self.base[stage][model][t].ravel()
            actuals = self.leaves[list(h.leaves)][t - 3 : t + 1].melt(
                var_name="unique_id", value_name="y", ignore_index=False
            )
            actuals, plan = actuals.reset_index(), None
            if self.disturbed:
                actuals = actuals[(actuals["unique_id"] != self.late) | (actuals["ds"] < today)]
                if day in (20, 21):  # revised on day 22
                    actuals = actuals.assign(y=actuals["y"].mask(actuals["ds"] == self.dates[20], 0))
                if day == 70:
                    plan = pd.DataFrame({"unique_id": [h.nodes[0]], "ds": ahead[2], "plan": 1e6})
            yield day, h, forecasts, actuals, plan

    def errors(self, result):
        """Of the last 30 days, by node."""
        h, recent = self.stages[-1], result[result["cutoff"] >= self.dates[-30]]
        actual = pd.DataFrame(self.values[-1], self.leaves.index, h.nodes).stack()
        squares = (recent["m/online"] - actual[pd.MultiIndex.from_frame(recent[["ds", "unique_id"]])].to_numpy()) ** 2
        return squares.groupby(recent["unique_id"]).mean()


def smoothed(values, alpha):
    """(ticks, horizons, nodes): a weekly pattern about a level, in square roots, so that forecasts do not add up."""
    roots, forecasts = np.sqrt(values), []
    level, season = roots[:7].mean(axis=0), np.zeros((7, roots.shape[1]))
    for t, value in enumerate(roots):
        error = value - level - season[t % 7]
        level, season[t % 7] = level + alpha * error, season[t % 7] + 0.05 * error
        forecasts.append((level + season[(t + 1 + np.arange(AHEAD)) % 7]) ** 2)
    return np.array(forecasts)


def in_python(story):
    live, parts = cc.frames.Reconciler(story.stages[0], [80, 95], reach=5), []
    for _, h, forecasts, actuals, plan in story.days():
        live = live.with_hierarchy(h)
        parts.append(live.update(forecasts, actuals, fixed=plan))
    return pd.concat(parts, ignore_index=True)


def at_the_command_line(story, run):
    said, written = [], None
    for day, h, forecasts, actuals, plan in story.days():
        if h is not written:
            nixtla_hierarchy(written := h)[0].to_parquet("S.parquet")
        forecasts.to_parquet("now.parquet")
        actuals.to_parquet("actuals.parquet")
        command = (
            "reconcile now.parquet --actuals actuals.parquet --hierarchy S.parquet --state s --reach 5 -o out.parquet"
        )
        if plan is not None:
            plan.to_csv("plan.csv", index=False)
            command += " --overrides plan.csv"
        if day == 80:  # after the output is in place, and before the state is
            assert (
                subprocess.run([sys.executable, "-c", KILLED_AT_RENAME, "1", *command.split()]).returncode
                == -signal.SIGKILL
            )
        said.append(run(command))
    assert f"has changed: it adds {story.added!r}" in said[30]
    assert f"has changed: it drops {story.retired!r}" in said[59]
    assert all(repr(story.late) in lines for lines in said[1:])
    assert not [name for name in os.listdir() if name.endswith(".tmp")]
    return read("out.parquet")


@pytest.mark.slow
def test_120_days_of_everything_that_goes_wrong(data, run):
    leaves = pd.read_csv(data / "wiki2_leaves.csv", index_col="ds", parse_dates=True)
    table = pd.read_csv(data / "wiki2_aggregation.csv", index_col="unique_id").drop(columns="level")
    full = cc.Hierarchy.from_matrix(table, [*table.index, *table.columns])
    story, calm = Story(leaves, full, True), Story(leaves, full, False)
    result = in_python(story)
    assert_same([at_the_command_line(story, run)], result)

    for day, h, forecasts, _, _ in story.days():
        rows = result[result["cutoff"] == story.dates[day]]
        assert len(rows) == len(forecasts)
        for model in ["m/online"] + ["n/online"] * (day >= 50):
            values = rows[model].to_numpy().reshape(AHEAD, -1)
            assert_allclose(values, h.aggregate(values[:, h.leaf_positions]), rtol=1e-9, atol=1e-6, equal_nan=False)
            assert (values[2, 0] == pytest.approx(1e6)) == (day == 70)
    errors, undisturbed = story.errors(result), calm.errors(in_python(calm))
    ratio = np.sqrt(errors.sum() / undisturbed[errors.index].sum())
    print(f"RMSE over an undisturbed run's: {ratio:.4f}")
    assert ratio == pytest.approx(1, abs=0.03)
