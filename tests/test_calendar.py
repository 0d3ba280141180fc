"""One calendar: regular times count one step each, and a time that breaks their pattern is named."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cohercast as cc


def retail_months(count, long_year=True):
    """Ends of months of 4, 4 and 5 weeks, with a 53rd week in the second year."""
    weeks = np.resize([4, 4, 5], count)
    weeks[23] += long_year
    return pd.Timestamp("2019-02-02") + pd.to_timedelta(7 * weeks.cumsum(), "D")


def codes(frequency, spelling):
    return pd.date_range("2023-11-20", periods=240, freq=frequency).strftime(spelling).astype(int)


CALENDARS = {
    "weekdays": pd.date_range("2024-02-01", periods=240, freq="B"),
    "weekdays and holidays": pd.date_range("2024-02-01", periods=242, freq="B").delete([30, 111]),
    "weekdays in UTC": pd.date_range("2024-02-01", periods=240, freq="B", tz="Europe/Paris").tz_convert("UTC"),
    "business hours": pd.date_range("2024-03-01", periods=240, freq="bh", tz="Europe/Paris"),
    "local quarter days": pd.date_range("2024-03-01", periods=240, freq="6h").tz_localize("Europe/Paris"),
    "three readings a day": pd.date_range("2024-03-01", periods=1920, freq="h")[
        np.isin(np.arange(1920) % 24, [7, 12, 22])
    ],
    "weeks": pd.date_range("2024-02-01", periods=240, freq="W"),
    "four weeks": pd.date_range("2004-02-01", periods=240, freq="4W"),
    "half months": pd.date_range("2014-02-01", periods=240, freq="SME"),
    "last weekdays of months": pd.date_range("2004-02-01", periods=240, freq="BME"),
    "4-4-5": retail_months(240),
    "hour codes": codes("h", "%Y%m%d%H"),
    "weekday codes": codes("B", "%Y%m%d"),
    "week codes": codes("W", "%G%V"),
    "month codes": codes("MS", "%Y%m"),
    "quarter codes": pd.Index(10 * (1960 + np.arange(240) // 4) + np.arange(240) % 4 + 1),
    "seconds since 1970": pd.Index(1_700_000_000 + 900 * np.arange(240)),
}


def series(times):
    return pd.DataFrame({"unique_id": "a", "ds": times, "y": np.random.default_rng(0).normal(size=len(times))})


@pytest.mark.parametrize("name", CALENDARS)
def test_any_regular_calendar_scores_as_whole_numbers_do(name):
    frame = series(CALENDARS[name])
    result = cc.frames.score(frame, horizon=12)
    assert_allclose(result["mse_bound"], cc.scan(frame["y"], 12).mse_bound)
    assert result["cutoff"].tolist() == frame["ds"][11:-12].tolist()


def test_retail_months_sum_to_quarters():
    result = cc.frames.aggregate_time(series(retail_months(24)).assign(y=1.0), cc.Hierarchy.temporal([3, 1]))
    assert result.query("level == 'k3'")["y"].tolist() == [3] * 8


@pytest.mark.parametrize("name", ["weekdays", "weeks", "hour codes", "month codes", "MS", "ME"])
def test_a_missing_time_leaves_its_own_block_empty_under_its_own_label(name):
    times = CALENDARS[name] if name in CALENDARS else pd.date_range("2004-01-01", periods=240, freq=name)
    result = cc.frames.aggregate_time(series(times).assign(y=1.0).drop(index=49), cc.Hierarchy.temporal([5, 1]))
    blocks = result.query("level == 'k5'")
    assert blocks["ds"].tolist() == times[4::5].tolist()
    assert_array_equal(blocks["y"], np.where(np.arange(48) == 9, np.nan, 5))


def test_blocks_never_drift_with_daylight_saving():
    frame, day = (
        series(pd.date_range("2024-03-20", periods=480, freq="h", tz="Europe/Paris")),
        cc.Hierarchy.temporal([24, 1]),
    )
    with pytest.raises(ValueError, match=r"clocks change before 2024-03-31 03:00.*UTC"):
        cc.frames.aggregate_time(frame, day)
    assert len(cc.frames.aggregate_time(frame.assign(ds=frame["ds"].dt.tz_convert("Etc/GMT-1")), day)) == 500
    days = series(pd.date_range("2024-03-20", periods=28, freq="D", tz="Europe/Paris"))
    assert len(cc.frames.aggregate_time(days, cc.Hierarchy.temporal([7, 1]))) == 32


@pytest.mark.parametrize(
    ("frequency", "count", "row", "stray"),
    [
        ("h", 78_400, 5000, "2015-07-28 08:00:01"),
        ("h", 78_400, 5000, "1970-01-01 00:00:00"),
        ("h", 78_400, 0, "2014-12-31 23:59:59"),
        ("h", 60, 59, "2015-01-03 11:30:00"),
        ("D", 400, 200, "2051-07-20 00:00:00"),
        ("B", 400, 6, "2015-01-10 00:00:00"),
        ("MS", 60, 7, "2015-08-15 00:00:00"),
    ],
)
def test_a_time_that_breaks_the_pattern_is_named(frequency, count, row, stray):
    frame = series(pd.date_range("2015-01-01", periods=count, freq=frequency))
    frame.loc[row, "ds"] = pd.Timestamp(stray)
    with pytest.raises(ValueError, match=f"column 'ds', row {row}: {stray} breaks the pattern.*freq"):
        cc.frames.score(frame, horizon=12)


def test_freq_overrules_what_the_times_show():
    frame, week = series(CALENDARS["weekdays"][2:22]).assign(y=1.0), cc.Hierarchy.temporal([5, 1])

    def sums(frame, freq):
        return cc.frames.aggregate_time(frame, week, freq=freq).query("level == 'k5'")["y"].fillna(0).tolist()

    assert sums(frame, None) == sums(frame, "B") == sums(frame, pd.offsets.BDay()) == [5] * 4
    assert sums(frame, "D") == sums(frame, "1d") == sums(frame, pd.Timedelta("24h")) == [5, 0, 0, 0, 0]
    uneven = frame.assign(ds=np.arange(20) ** 3)
    assert sums(uneven, "irregular") == [5] * 4
    for freq, message in (("W", "row 1: .* breaks"), (1, "does not suit"), ("often", "freq must be")):
        with pytest.raises(ValueError, match=message):
            sums(frame, freq)


def test_times_between_a_backtests_windows_are_gaps_and_never_closed():
    frame = series(pd.date_range("2024-01-01", periods=168 * 6, freq="h"))
    cv = frame.assign(cutoff=frame["ds"].dt.floor("168h") - pd.Timedelta("1h"), m=0.0)
    scores = cc.frames.score(cv[cv["ds"] - cv["cutoff"] <= pd.Timedelta("24h")][24:])
    assert scores["scp"].isna().all()
    assert scores["m-mse"].notna().all()
