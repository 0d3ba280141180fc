"""`frames.Reconciler`: however the inputs arrive, the numbers are those of one pass over the right ones."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import cohercast as cc
from benches.synthetic import TREE, cross_validation
from tests.test_calendar import CALENDARS
from tests.test_frames import KINDS, as_pandas

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEYS = ["cutoff", "ds", "unique_id"]
HOUR = pd.Timedelta("1h")


def batches(cv, key="cutoff"):
    return [batch for _, batch in cv.groupby(key)]


def assert_same(parts, expected):
    keys = [key for key in (*KEYS, "node") if key in expected]
    result, expected = (frame.sort_values(keys) for frame in (pd.concat(map(as_pandas, parts)), expected))
    assert result[keys].to_numpy().tolist() == expected[keys].to_numpy().tolist()
    columns = [name for name in expected if "/online" in name]
    assert expected[columns].notna().any().all()
    assert_allclose(result[columns], expected[columns], rtol=1e-9)


def on_calendar(times, cutoffs, horizon, models=("m",)):
    """(frame, series), with the hours of `cross_validation` replaced by these times."""
    frames = cross_validation(TREE, cutoffs, horizon, 1, models)
    start = frames[1]["ds"].min()
    return [
        frame.assign(**{name: times[(frame[name] - start) // HOUR] for name in ("ds", "cutoff") if name in frame})
        for frame in frames
    ]


@pytest.mark.parametrize(("horizon", "step", "reach"), [(3, 1, None), (3, 1, 0), (5, 2, 0), (5, 2, 3), (2, 7, 3)])
def test_daily_updates_with_a_save_and_load_between_equal_one_pass(reach, horizon, step, tmp_path):
    cv, series = cross_validation(TREE, 16, horizon, step, ["m", "n"])
    cv = cv.assign(**{"m-lo-80": cv["m"] - 1.3, "m-hi-80": cv["m"] + 1.3})
    live, parts = cc.frames.Reconciler(TREE, [80], [0.05], reach=reach), []
    for batch in batches(cv):
        since = series["ds"].between(batch["cutoff"].max() - (step - 1) * HOUR, batch["cutoff"].max())
        parts.append(live.update(batch.drop(columns="y"), series[since]))
        live.save(tmp_path / "state")
        live = cc.frames.Reconciler.load(tmp_path / "state")
    assert_same(parts, cc.frames.reconcile_online(cv, TREE, level=[80], quantiles=[0.05]))


@pytest.mark.parametrize("name", CALENDARS)
def test_any_regular_calendar_gives_the_numbers_of_whole_number_times(name):
    cv, _ = on_calendar(CALENDARS[name], 200, 3)
    whole, _ = on_calendar(pd.RangeIndex(240), 200, 3)
    expected = cc.frames.reconcile_online(whole, TREE)
    assert_allclose(cc.frames.reconcile_online(cv, TREE)["m/online"], expected["m/online"], rtol=1e-12)
    live, last = cc.frames.Reconciler(TREE, reach=2), whole["cutoff"] > whole["cutoff"].max() - 7
    parts = [live.update(part) for part in (cv[~last], *batches(cv[last]))]
    assert_same(parts, cv.assign(**{"m/online": expected["m/online"]}))


@pytest.mark.parametrize("name", ["weekdays", "weeks", "month codes", "hour codes", "half months", "4-4-5"])
def test_the_calendar_is_found_from_single_forecasts_as_they_come(name):
    cv, _ = on_calendar(CALENDARS[name], 26, 1)
    live = cc.frames.Reconciler(TREE)
    assert_same([live.update(batch) for batch in batches(cv)], cc.frames.reconcile_online(cv, TREE))


def test_a_backtest_of_some_weekdays_goes_live_on_every_day():
    cv, _ = on_calendar(pd.date_range("2024-01-01", periods=120), 100, 3)
    cv = cv[(cv["cutoff"].dt.day_of_week == 6) | (cv["cutoff"] > "2024-04-01")]
    live, later = cc.frames.Reconciler(TREE, reach=2), cv["cutoff"] > "2024-04-01"
    parts = [live.update(part) for part in (cv[~later], *batches(cv[later]))]
    assert_same(parts, cc.frames.reconcile_online(cv, TREE, freq="D"))


def test_when_the_calendar_changes_no_forecast_is_paired_with_another_times_value():
    """Forecasts are exact and add up, so any error that is learned comes from a wrong pairing."""
    days = pd.date_range("2024-01-01", periods=140)
    cv, _ = on_calendar(days[(days.day_of_week < 5) | (days > "2024-04-01")], 90, 5)
    cv["m"], live = cv["y"], cc.frames.Reconciler(TREE, [90], reach=1)
    weekdays = cv[cv["ds"] <= "2024-04-05"]
    live.update(weekdays[weekdays["cutoff"] < "2024-03-28"])
    for batch in batches(cv[cv["cutoff"] >= "2024-03-28"]):
        if batch["cutoff"].max() == pd.Timestamp("2024-04-01"):
            with pytest.raises(ValueError, match=r"2024-04-06 00:00:00 breaks the pattern.*freq"):
                live.update(batch)
            live = live.with_options(freq="D")
        result = live.update(batch)
    assert_allclose(result["m/online-hi-90"], result["y"], atol=1e-3)


def test_a_finer_step_is_named_and_changes_nothing():
    cv, _ = cross_validation(TREE, 12, 2)
    live, (*earlier, last) = cc.frames.Reconciler(TREE, reach=2), batches(cv)
    parts = [live.update(batch) for batch in earlier]
    for shift in ("1s", "30min", "9999D"):
        with pytest.raises(ValueError, match=r"forecasts, column '(ds|cutoff)', row \d+: 20.*freq"):
            live.update(last.assign(ds=last["ds"] + pd.Timedelta(shift), cutoff=last["cutoff"] + pd.Timedelta(shift)))
    assert_same([*parts, live.update(last)], cc.frames.reconcile_online(cv, TREE))


@pytest.mark.parametrize("stray", ["2024-07-27 09:00:01", "1970-01-01 00:00:00"])
@pytest.mark.parametrize("horizon", [None, 1])
def test_one_stray_among_many_hours_is_named(stray, horizon):
    h = cc.Hierarchy.from_edges({"total": ["a", "b"]})
    cv = cross_validation(h, 78_400, 1)[0].drop(columns=["cutoff"] if horizon else [])
    cv.loc[5000, "ds"] = pd.Timestamp(stray)
    with pytest.raises(ValueError, match=f"column 'ds', row 5000: {stray} breaks the pattern"):
        cc.frames.reconcile_online(cv, h, horizon=horizon)


def test_times_with_no_step_need_freq(rng):
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(1, 9000, 60).cumsum(), "s")
    cv, whole = (on_calendar(each, 50, 2)[0] for each in (times, pd.RangeIndex(60)))
    with pytest.raises(ValueError, match="not evenly spaced"):
        cc.frames.reconcile_online(cv, TREE)
    result = cc.frames.reconcile_online(cv, TREE, freq="irregular")
    assert_allclose(result["m/online"], cc.frames.reconcile_online(whole, TREE)["m/online"], rtol=1e-12)


def test_a_shop_that_always_reports_late_is_learned_when_it_does():
    cv, series = cross_validation(TREE, 25, 2)
    live = cc.frames.Reconciler(TREE, [80], reach=1)
    for batch in batches(cv):
        now = batch["cutoff"].max()
        known = series[
            (series["ds"] == now - HOUR * (series["unique_id"] == "c").astype(int))
            & series["unique_id"].isin(TREE.leaves)
        ]
        result = live.update(batch.drop(columns="y"), known)
    assert live.remarks == [f"1 actual values of 'c' are missing, from {now} on"]
    so_far = cv.assign(y=cv["y"].mask((cv["unique_id"] == "c") & (cv["ds"] == now)))
    assert_same([result], batches(cc.frames.reconcile_online(so_far, TREE, level=[80]))[-1])
    assert result.notna().all().all()


def test_revisions_are_learned_within_reach_and_named_beyond_it():
    cv, series = cross_validation(TREE, 20, 2)
    *earlier, last, after = batches(cv.drop(columns="y"))
    wrong_at = series["ds"] == earlier[-4]["cutoff"].max()
    wrong = series.assign(y=series["y"].mask(wrong_at & (series["unique_id"] == "a"), 500))
    near, far = (cc.frames.Reconciler(TREE, [80], reach=reach) for reach in (4, 3))
    for live in (near, far):
        for batch in earlier:
            live.update(batch, wrong)
    assert near.update(None, series[wrong_at]) is None
    assert_same([near.update(last)], batches(cc.frames.reconcile_online(cv, TREE, level=[80]))[-2])
    with pytest.warns(
        UserWarning, match="1 new or revised values of 'a' in actuals, from 2024-01-01 15:00:00 on, came"
    ):
        far.update(last, series)
    far.update(after, series)  # said once


@pytest.mark.parametrize(("kind", "reach"), [("pandas", None), ("polars", 0), ("arrow", 2)])
def test_the_latest_batch_again_corrected_or_completed_is_as_if_right_the_first_time(kind, reach):
    cv, _ = cross_validation(TREE, 12, 2, models=["m", "n"])
    *earlier, first, second, third, last = batches(cv)
    expected = batches(cc.frames.reconcile_online(cv, TREE, level=[80]))
    live, given = cc.frames.Reconciler(TREE, [80], reach=reach), KINDS[kind]
    live.update(given(pd.concat(earlier)))
    live.update(given(first.assign(m=3 * first["m"])))
    assert_same([live.update(given(first))], expected[-4])
    assert_same([live.update(given(first))], expected[-4])
    with pytest.warns(UserWarning, match=r"[mn]/online is empty in 4 rows of 'total', 'west', from 2024-01-01 11:00"):
        live.update(given(second[second["unique_id"] != "e"]))
    assert_same([live.update(given(second[second["unique_id"] == "e"]))], expected[-3])
    live.update(given(third.drop(columns="n")))
    assert_same([live.update(given(third.drop(columns="m")))], expected[-2])
    assert_same([live.update(given(last))], expected[-1])


def test_a_growing_frame_gives_its_new_cutoffs_and_names_what_changed_too_late():
    cv, _ = cross_validation(TREE, 14, 2)
    live, cutoffs = cc.frames.Reconciler(TREE, reach=2), cv["cutoff"].unique()
    parts = [live.update(cv[cv["cutoff"] <= cutoff]) for cutoff in cutoffs[:-1]]
    with pytest.warns(
        UserWarning, match="'cutoff', row 6: 2024-01-01 04:00:00 is of a batch whose correction came too"
    ):
        parts.append(live.update(cv.assign(m=cv["m"] + (cv["cutoff"] == cutoffs[3]))))
    assert_same(parts, cc.frames.reconcile_online(cv, TREE))
    assert list(live.update(batches(cv)[1])) == list(parts[0])
    assert live.remarks == ["every forecast in forecasts was reconciled in an earlier run"]


def test_a_skipped_batch_may_come_within_reach():
    cv, _ = cross_validation(TREE, 12, 2)
    parts, live = batches(cv), cc.frames.Reconciler(TREE, reach=3)
    for i in (0, 1, 3, 4, 5, 6, 7, 9, 10):
        live.update(parts[i])
    with pytest.raises(ValueError, match="03:00:00 is of a batch that came too late"):
        live.update(parts[2])
    expected = batches(cc.frames.reconcile_online(cv.drop(parts[2].index), TREE))
    assert_same([live.update(parts[8])], expected[7])
    assert_same([live.update(parts[11])], expected[10])


def test_models_come_and_go():
    cv, _ = cross_validation(TREE, 24, 2, models=["m", "n"])
    day = cv["cutoff"].rank(method="dense")
    cv = cv.assign(m=cv["m"].mask(day.between(8, 15)), n=cv["n"].mask(day < 6))
    live = cc.frames.Reconciler(TREE, [80], reach=2)
    parts = [live.update(batch.dropna(axis=1)) for batch in batches(cv)]
    assert "m/online" not in parts[9]
    with pytest.warns(UserWarning, match="[mn]/online is empty"):
        assert_same(parts, cc.frames.reconcile_online(cv, TREE, level=[80]))


def test_frames_without_cutoffs_continue():
    frame = cross_validation(TREE, 30, 1)[0].drop(columns="cutoff")
    live = cc.frames.Reconciler(TREE, [80], horizon=4, reach=2)
    assert_same(map(live.update, batches(frame, "ds")), cc.frames.reconcile_online(frame, TREE, level=[80], horizon=4))


def test_the_state_stops_growing(tmp_path):
    cv, _ = on_calendar(pd.RangeIndex(7000), 6600, 1)
    live, sizes = cc.frames.Reconciler(TREE, freq=1), []
    for start in range(0, 6600, 2200):
        live.update(cv[cv["cutoff"].between(start, start + 2198)])
        live.update(cv[cv["cutoff"] == start + 2199])
        live.save(tmp_path / "state")
        sizes.append((tmp_path / "state").stat().st_size)
    assert live.reach == 60
    assert max(sizes) - min(sizes) < 100


def test_a_very_large_hierarchy_is_updated_in_place_and_says_when_that_failed(monkeypatch):
    monkeypatch.setattr("cohercast.frames.update._MOST_VALUES", 15)
    cv, _ = cross_validation(TREE, 6, 2)
    live, (*earlier, last) = cc.frames.Reconciler(TREE), batches(cv)
    parts = [live.update(batch) for batch in earlier]
    stale = copy.copy(live)
    assert_same([*parts, live.update(last)], cc.frames.reconcile_online(cv, TREE))
    assert live.reach == 0
    with pytest.raises(RuntimeError, match="load the saved state"):
        stale.update(last)


def test_copies_are_independent_and_settings_are_saved(tmp_path):
    cv, _ = cross_validation(TREE, 12, 2)
    settings = {"forgetting": np.float64(0.9), "prior": cc.Prior(np.eye(3), 0.1)}
    live, (*earlier, last) = cc.frames.Reconciler(TREE, reach=2, **settings), batches(cv)
    for batch in earlier:
        live.update(batch)
    live.save(tmp_path / "state")
    copies = [copy.copy(live), pickle.loads(pickle.dumps(live)), cc.frames.Reconciler.load(tmp_path / "state"), live]
    cv["n"] = cv["m"].where(cv["cutoff"] == last["cutoff"].max())
    with pytest.warns(UserWarning, match="n/online is empty"):
        expected = batches(cc.frames.reconcile_online(cv, TREE, **settings))[-1]
    for each in copies:
        assert_same([each.update(batches(cv)[-1])], expected)


def test_a_models_reconciler_shows_its_weights():
    cv, series = cross_validation(TREE, 12, 1)
    live, expected = cc.frames.Reconciler(TREE, reach=2), cc.OnlineReconciler(TREE, [1])
    for batch in batches(cv):
        live.update(batch)
    expected.run(cv["m"].to_numpy().reshape(8, -1).T[:, None], series["y"].to_numpy().reshape(8, -1).T[:-1, 3:])
    assert_allclose(live.reconciler("m").weights().theta, expected.weights().theta, rtol=1e-9)


def test_damaged_and_foreign_states_are_refused(tmp_path):
    path, live = tmp_path / "state", cc.frames.Reconciler(TREE, reach=1)
    for batch in batches(cross_validation(TREE, 4, 1)[0]):
        live.update(batch)
    live.save(path)
    content = path.read_bytes()
    for bad in (content[:-40], content[:3], content.replace(b'"offset": 0', b'"offset": 1')):
        path.write_bytes(bad)
        with pytest.raises(ValueError, match="state is truncated or altered"):
            cc.frames.Reconciler.load(path)
    cc.OnlineReconciler(TREE).save(path)
    with pytest.raises(ValueError, match="not made from frames"):
        cc.frames.Reconciler.load(path)
