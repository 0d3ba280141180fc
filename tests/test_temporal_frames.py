"""Blocks of time in frames, as `aggregate_time` gives them, against the array API."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import cohercast as cc
from tests.test_frames import KINDS, as_pandas
from tests.test_live import HOUR, assert_same, batches

EDGES = {"total": ["a", "b"]}
SHOPS, BLOCKS = cc.Hierarchy.from_edges(EDGES), cc.Hierarchy.temporal([4, 2, 1])
BOTH, PERIODS = SHOPS.cross(BLOCKS), 12


def frames(lead=0):
    """(forecasts, series), with `period` beside the blocks to tell the tests where each row belongs."""
    rng, hours = np.random.default_rng(0), pd.date_range("2024-01-01", periods=4 * PERIODS, freq="h")
    leaves = pd.DataFrame({"shop": np.repeat(["a", "b"], len(hours)), "ds": np.tile(hours, 2)})
    series, _ = cc.frames.aggregate(leaves.assign(y=rng.normal(20, 3, len(leaves))), [["shop"]])
    blocks = cc.frames.aggregate_time(series, BLOCKS)
    blocks["cutoff"] = blocks["ds"].dt.floor("4h") - (1 + lead) * HOUR
    return blocks.assign(m=blocks["y"] + rng.normal(size=len(blocks))), series


def as_array(frame, column, hierarchy, series=None):
    """(periods, nodes)"""
    frame = as_pandas(frame)
    frame = frame.assign(name=frame["unique_id"] + "@" + frame["node"], period=frame["ds"].dt.floor("4h"))
    names = [node if series is None else f"{series}@{node}" for node in hierarchy.nodes]
    return frame.pivot(index="period", columns="name", values=column)[names].to_numpy()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("hierarchy", "series"), [(BLOCKS, "b"), (BOTH, None)])
def test_batch(hierarchy, series, kind):
    frame = frames()[0].drop(columns="cutoff").sample(frac=1, random_state=0)
    later = frame["ds"] >= "2024-01-02 12:00"
    result = cc.frames.reconcile(KINDS[kind](frame[later]), hierarchy, fitted=KINDS[kind](frame[~later]), level=[80])
    residuals = as_array(frame[~later].eval("e = y - m"), "e", hierarchy, series)
    expected = cc.reconcile(as_array(frame[later], "m", hierarchy, series), hierarchy, residuals=residuals)
    assert_allclose(as_array(result, "m/mint_shrink", hierarchy, series), expected.mean, rtol=1e-10)
    assert_allclose(
        as_array(result, "m/mint_shrink-hi-80", hierarchy, series)[0], expected.interval(0.8)[1][0], rtol=1e-10
    )


@pytest.mark.parametrize(("hierarchy", "series", "lead"), [(BLOCKS, "b", 0), (BLOCKS, "b", 5), (BOTH, None, 2)])
def test_online_in_one_pass_and_period_by_period(hierarchy, series, lead):
    frame, actuals = frames(lead)
    result = cc.frames.reconcile_online(frame, hierarchy, level=[80])
    base = np.full((4 * PERIODS, len(hierarchy.nodes)), np.nan)
    base[::4] = as_array(frame, "m", hierarchy, series)
    values = actuals.pivot(index="ds", columns="unique_id", values="y")[["a", "b"] if series is None else [series]]
    observed = np.pad(values, ((1 + lead, 0), (0, 0)), constant_values=np.nan)[: len(base)]
    expected = cc.OnlineReconciler(hierarchy, lead=lead).run(base, observed)[::4]
    assert_allclose(as_array(result, "m/online", hierarchy, series), expected.mean, rtol=1e-9)
    assert_allclose(as_array(result, "m/online-hi-80", hierarchy, series), expected.interval(0.8)[1], rtol=1e-9)

    live = cc.frames.Reconciler(hierarchy, [80], reach=2)
    assert_same(
        [live.update(b.drop(columns="y"), actuals[actuals["ds"] <= b["cutoff"].max()]) for b in batches(frame)], result
    )
    live = cc.frames.Reconciler(hierarchy, [80], reach=2, lead=lead)
    assert_same([live.update(b.drop(columns="cutoff")) for b in batches(frame)], result.drop(columns="cutoff"))


def test_two_periods_from_each_cutoff_have_weights_of_their_own_and_series_may_join():
    near, far = frames()[0], frames(4)[0].eval("m = 2 * m - y")
    near, far = (frame[(frame["unique_id"] != "a") | (frame["cutoff"] > "2024-01-02")] for frame in (near, far))
    live = cc.frames.Reconciler(BLOCKS, reach=2)
    expected = pd.concat([cc.frames.reconcile_online(frame, BLOCKS) for frame in (near, far)])
    assert_same(map(live.update, batches(pd.concat([near, far]))), expected)
    assert live.reconciler("m", "a", lead=4).hierarchy == BLOCKS


def test_a_period_may_come_in_parts():
    frame, _ = frames()
    live, last = cc.frames.Reconciler(BOTH), frame["cutoff"] == frame["cutoff"].max()
    live.update(frame[~last | (frame["level"] == "k1")])
    assert_same([live.update(frame[last & (frame["level"] != "k1")])], cc.frames.reconcile_online(frame, BOTH)[last])


@pytest.mark.parametrize(("options", "hierarchy"), [("", BLOCKS), ("--hierarchy shops.json", BOTH)])
def test_the_command_line(options, hierarchy, run, tmp_path):
    frame = frames()[0].drop(columns="cutoff")
    frame, report = (frame, "") if options else (frame[frame["unique_id"] != "total"], "--report report.html")
    frame.to_csv("blocks.csv", index=False)
    (tmp_path / "shops.json").write_text(json.dumps(EDGES))
    run(f"reconcile blocks.csv --blocks 4,2,1 {options} --lead 2 --state s -o online.csv {report}")
    run(f"reconcile blocks.csv --blocks 4,2,1 {options} --method wls_struct -o batch.csv {report}")
    assert_same([pd.read_csv("online.csv", parse_dates=["ds"])], cc.frames.reconcile_online(frame, hierarchy, lead=2))
    expected = cc.frames.reconcile(frame, hierarchy, method="wls_struct")
    assert_allclose(pd.read_csv("batch.csv")["m/wls_struct"], expected["m/wls_struct"], rtol=1e-12)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda f: f.drop(columns="node"), {}, "no column 'node'.*aggregate_time"),
        (lambda f: f.replace("k2_2", "k3_1"), {}, "row 13: 'total@k3_1' is not in the hierarchy"),
        (lambda f: f.assign(cutoff=f["cutoff"] + HOUR), {}, "row 0: .* starts by its cutoff"),
        (lambda f: f, {"lead": 2}, "does not give lead=2"),
        (lambda f: f, {"horizon": 2}, "give lead"),
    ],
)
def test_mistakes_are_named(change, settings, message):
    with pytest.raises(ValueError, match=message):
        cc.frames.reconcile_online(change(frames()[0]), BLOCKS, **settings)
