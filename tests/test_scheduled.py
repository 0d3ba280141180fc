"""The command line with `--state`."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import cohercast as cc
from benches.synthetic import TREE, cross_validation
from tests.test_live import assert_same, batches, on_calendar

FIXTURES = Path(__file__).parent / "fixtures"


def write_batches(horizon=3, step=2, count=4):
    cv, _ = cross_validation(TREE, 5 * count, horizon, step)
    for i, cutoffs in enumerate(np.split(cv["cutoff"].unique().to_numpy(), count)):
        cv[cv["cutoff"].isin(cutoffs)].to_csv(f"{i}.csv", index=False)
    return cc.frames.reconcile_online(cv, TREE, level=[80, 95])


def assert_outputs_equal(expected, names):
    result = pd.concat([pd.read_csv(name, parse_dates=["ds", "cutoff"]) for name in names])
    merged = expected.merge(result, on=["unique_id", "ds"] + ["cutoff"] * ("cutoff" in result))
    assert len(merged) == len(expected) == len(result)
    assert_allclose(merged["m/online-lo-80_x"], merged["m/online-lo-80_y"], rtol=1e-11)


def test_resuming_equals_one_pass_and_never_learns_a_batch_twice(run, tmp_path):
    expected = write_batches()
    for i in range(4):
        run(f"reconcile {i}.csv --hierarchy tree.json --state s -o out{i}.csv")
        state = (tmp_path / "s").read_bytes()
        assert "learned already" in run(f"reconcile {i}.csv --hierarchy tree.json --state s -o again{i}.csv")
        assert (tmp_path / f"again{i}.csv").read_text() == (tmp_path / f"out{i}.csv").read_text()
        assert (tmp_path / "s").read_bytes() == state
    assert "nothing was written" in run("reconcile 1.csv --hierarchy tree.json --state s -o out1.csv")
    assert_outputs_equal(expected, [f"out{i}.csv" for i in range(4)])
    assert "forgetting='auto', not 0.9" in run("reconcile 3.csv --hierarchy tree.json --state s --forgetting 0.9", 2)


def test_a_live_schedule_learns_from_a_separate_file_of_actuals(run):
    cv, series = cross_validation(TREE, 6, 3)
    for i, (cutoff, batch) in enumerate(cv.groupby("cutoff")):
        batch.drop(columns="y").to_csv("now.csv", index=False)
        series[series["ds"] <= cutoff].to_csv("actuals.csv", index=False)
        run(f"reconcile now.csv --actuals actuals.csv --hierarchy tree.json --state s -o out{i}.csv")
    assert_outputs_equal(cc.frames.reconcile_online(cv, TREE, level=[80]), [f"out{i}.csv" for i in range(6)])


def test_a_growing_file_without_cutoffs_resumes(run):
    frame = cross_validation(TREE, 12, 1)[0].drop(columns="cutoff")
    for end in frame["ds"].unique()[[1, 2, 7, 11]]:
        frame[frame["ds"] <= end].to_csv("all.csv", index=False)
        run("reconcile all.csv --horizon 4 --hierarchy tree.json --state s -o out.csv")
    expected = cc.frames.reconcile_online(frame, TREE, horizon=4).sort_values(["ds", "unique_id"])
    assert_allclose(
        pd.read_csv("out.csv").sort_values(["ds", "unique_id"])["m/online"], expected["m/online"], rtol=1e-11
    )


def test_a_batch_that_arrives_beyond_reach_is_refused(run):
    write_batches(step=4)
    for i in (0, 2):
        run(f"reconcile {i}.csv --hierarchy tree.json --state s -o out.csv --reach 0")
    assert "in order of time" in run("reconcile 1.csv --hierarchy tree.json --state s -o out.csv", 2)


KILLED_AT_RENAME = """
import os, signal, sys, itertools
from cohercast.cli import main
calls, replace = itertools.count(), os.replace
os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == int(sys.argv[1]) else replace(*paths)
main(sys.argv[2:])
"""


def test_kills_and_second_copies_lose_nothing(run):
    expected = write_batches(count=5)
    commands = [f"reconcile {i}.csv --hierarchy tree.json --state s -o out{i}.csv" for i in range(5)]
    copies = [subprocess.Popen([sys.executable, "-m", "cohercast", *commands[0].split()]) for _ in range(3)]
    assert [copy.wait() for copy in copies] == [0, 0, 0]
    for rename, command in enumerate(commands[1:3]):  # of the output, and of the state
        assert (
            subprocess.run([sys.executable, "-c", KILLED_AT_RENAME, str(rename), *command.split()]).returncode
            == -signal.SIGKILL
        )
        run(command)
    for command in commands[3:]:
        run(command)
    assert not [name for name in os.listdir() if name.endswith(".tmp")]
    assert_outputs_equal(expected, [f"out{i}.csv" for i in range(5)])


@pytest.mark.parametrize(("step", "kept"), [(24, range(13, 37)), (1, [3]), (1, [1, 7])])
def test_horizons_with_holes_resume_one_cutoff_at_a_time(step, kept, run):
    cv, series = cross_validation(TREE, 9, max(kept), step)
    cv = cv[((cv["ds"] - cv["cutoff"]) // pd.Timedelta("1h")).isin(kept)]
    cv = cv.drop(cv.index[(cv["cutoff"] == cv["cutoff"].min()) & (cv["ds"] == cv["ds"].min())][: 8 * (len(kept) > 1)])
    for i, (_, batch) in enumerate(cv.groupby("cutoff")):
        batch.to_parquet("now.parquet")
        run(f"reconcile now.parquet --hierarchy tree.json --state s -o out{i}.csv")
    assert cc.frames.Reconciler.load("s").reconciler("m").settings.horizons == tuple(kept)
    assert_outputs_equal(cc.frames.reconcile_online(cv, TREE, level=[80]), [f"out{i}.csv" for i in range(9)])
    if step == 24:
        errors = ((cv["y"] - cv["m"]) ** 2).groupby([cv["unique_id"], cv["cutoff"]]).mean()
        assert cc.frames.summarize(cv, series).models()["mse"][0] == pytest.approx(errors.mean())


def test_a_scheduled_run_says_when_it_learns_nothing_and_repeats_with_its_settings(run, tmp_path):
    for i, (_, batch) in enumerate(cross_validation(TREE, 2, 1)[0].groupby("cutoff")):
        batch.assign(y=np.nan).to_csv("now.csv", index=False)
        printed = run("reconcile now.csv --hierarchy tree.json --state s -o out.csv")
        assert ("nothing was learned" in printed) == (i == 1)
    write_batches()
    run("reconcile 0.csv --hierarchy tree.json --state t -o a.csv --strength 1000")
    run("reconcile 0.csv --hierarchy tree.json --state t -o b.csv")
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text()


def read(name):
    return pd.read_parquet(name) if "parquet" in name else pd.read_csv(name, parse_dates=["ds", "cutoff"])


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_an_output_file_keeps_its_earlier_cutoffs_and_a_new_one_gets_the_new(output, run):
    cv, _ = cross_validation(TREE, 12, 2, models=["m", "n"])
    cv["note"], last = '=1,"2"', cv["cutoff"] == cv["cutoff"].max()
    command = "reconcile cv.csv --hierarchy tree.json --state s -o "
    cv[~last].drop(columns="n").to_csv("cv.csv", index=False)
    run(command + output)
    before = read(output)
    for factor in (2, 1):  # wrong, and then corrected
        cv.assign(m=cv["m"].mask(last, factor * cv["m"]), n=cv["n"].where(last)).to_csv("cv.csv", index=False)
        run(command + output)
    after = read(output)
    pd.testing.assert_frame_equal(after[: len(before)][list(before)], before)
    assert after["n/online"].notna().tolist() == [False] * 176 + [True] * 16
    assert_same([after], cc.frames.reconcile_online(cv, TREE, level=[80], models=["m"]))
    run(command + "new.csv")
    assert len(read("new.csv")) == 16


def test_a_file_that_is_not_an_earlier_output_is_left_alone(run, tmp_path):
    write_batches()
    (tmp_path / "out.csv").write_text("name,phone\nsomebody,1\n")
    assert "cannot be kept" in run("reconcile 0.csv --hierarchy tree.json --state s -o out.csv", 2)
    assert (tmp_path / "out.csv").read_text() == "name,phone\nsomebody,1\n"
    assert not (tmp_path / "s").exists()


def test_a_state_passes_between_python_and_the_command_line(run):
    cv, _ = cross_validation(TREE, 12, 2)
    *earlier, second, third = batches(cv)
    live = cc.frames.Reconciler(TREE, level=[70], forgetting=0.95, reach=2)
    parts = [live.update(pd.concat(earlier))]
    live.save("s")
    second.to_csv("now.csv", index=False)
    run("reconcile now.csv --hierarchy tree.json --state s -o out.csv")
    parts += [read("out.csv"), cc.frames.Reconciler.load("s").update(third)]
    assert_same(parts, cc.frames.reconcile_online(cv, TREE, level=[70], forgetting=0.95))


@pytest.mark.parametrize("name", ["monthly", "no-cutoffs"])
def test_version_1_states_continue_with_their_pending_forecasts_and_values(name, run):
    """Each was saved after 20 cutoffs of these frames."""
    cv, _ = on_calendar(pd.date_range("2021-01-01", periods=40, freq="MS"), 30, 3, ["m", "n"])
    key, timing = "cutoff", {}
    if name == "no-cutoffs":
        cv, key, timing = cross_validation(TREE, 30, 1, 1, ["m", "n"])[0].drop(columns="cutoff"), "ds", {"horizon": 3}
    shutil.copy(FIXTURES / f"{name}.v1.state", "s")
    for batch in batches(cv, key)[20:]:
        batch.to_parquet("now.parquet")
        run("reconcile now.parquet --hierarchy tree.json --state s -o out.parquet --strength 3 --reach 2")
    expected = cc.frames.reconcile_online(cv, TREE, forgetting=0.99, strength=3, **timing)
    assert_same([read("out.parquet")], pd.concat(batches(expected, key)[20:]))
    assert read("out.parquet").notna().all().all()


def test_a_version_1_state_with_default_settings_continues_from_a_file_that_grew():
    h = cc.Hierarchy.from_edges({"total": ["a", "b"]})
    cv, _ = cross_validation(h, 25, 2)
    live = cc.frames.Reconciler.load(FIXTURES / "frames.v1.state").with_options(level=[80])
    result = live.update(cv.drop(columns="y"))
    assert result["cutoff"].min() == pd.Timestamp("2024-01-01 21:00")
    assert result.notna().all().all()
    assert live.reconciler("m").ticks == 25
