"""Fleets, threads, forks and Ctrl-C."""

import _thread
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cohercast as cc
from benches.synthetic import DAY, TREE, stream
from tests.twins import assert_identical


def fleet(h, members, ticks):
    streams = [stream(h, ticks, seed=member) for member in range(members)]
    return (np.stack([one[part] for one in streams], axis=1) for part in (0, 1))


@pytest.mark.parametrize("settings", [{}, {"forgetting": 0.99, "strength": 1}, {"window": 5}], ids=str)
@pytest.mark.parametrize("h", [TREE, DAY], ids=["tree", "day"])
def test_each_member_equals_a_lone_reconciler_whatever_its_neighbours_hold(h, settings, isa):
    base, observed = fleet(h, 11, 45)
    base[30, 2, 1] = observed[31, 3] = np.nan
    base[35, 4, 0] = observed[37, 5] = np.inf
    f = cc.OnlineReconciler(h, batch=11, workers=2, **settings).run(base, observed)
    assert np.argwhere(f.skipped).tolist() == [[35, 4], [37, 5]]
    assert np.isnan(f.mean[f.skipped]).all()
    base[f.skipped] = observed[f.skipped] = np.nan
    for member in range(11):
        alone = cc.OnlineReconciler(h, **settings).run(base[:, member], observed[:, member])
        assert_array_equal(f.mean[:, member], alone.mean)
        assert_array_equal(f.variance[:, member], alone.variance)


def test_workers_steps_and_horizons_change_nothing(isa, rng):
    base, observed = rng.normal(size=(20, 300, 2, 8)), rng.normal(size=(20, 300, 5))
    one, two, stepped = (cc.OnlineReconciler(TREE, [1, 2], batch=300, workers=w) for w in (1, 2, 2))
    f = one.run(base, observed, regressors=np.ones(20))
    assert_identical(f, two.run(base, observed, regressors=np.ones(20)))
    out = stepped.step(base[0], observed[0], regressors=1)
    arrays = out.mean, out.skipped
    for t in range(1, 20):
        assert stepped.step(base[t], observed[t], regressors=1, out=out) is out
        assert_array_equal(out.mean, f.mean[t])
    assert out.mean is arrays[0]
    assert out.skipped is arrays[1]
    assert stepped.tuning(horizon=2, member=7).candidates == one.tuning(horizon=2, member=7).candidates


def both_jobs(_=None):
    rng = np.random.default_rng(0)
    base, observed, (x, y) = (
        rng.normal(size=(40, 200, 8)),
        rng.normal(size=(40, 200, 5)),
        rng.normal(size=(2, 4000, 96)),
    )
    mean = cc.OnlineReconciler(TREE, batch=200, workers=2).run(base, observed).mean
    return np.r_[mean.ravel(), cc.score(x, y, workers=2).mse_bound]


def test_separate_objects_are_safe_in_separate_threads():
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(both_jobs, range(8)):
            assert_array_equal(result, both_jobs())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_work_with_two_workers_continues_after_a_fork():
    before = both_jobs()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(both_jobs).get(timeout=120), before)


def test_two_threads_on_one_reconciler_never_corrupt_it():
    base, observed, _ = stream(TREE, 5000)
    shared, serial = cc.OnlineReconciler(TREE), cc.OnlineReconciler(TREE)

    def attempt(_):
        try:
            shared.run(base, observed)
        except RuntimeError as error:
            return "another thread" not in str(error)
        return True

    with ThreadPoolExecutor(4) as pool:
        successes = sum(pool.map(attempt, range(24)))
    for _ in range(successes):
        serial.run(base, observed)
    assert pickle.dumps(shared) == pickle.dumps(serial)


@pytest.mark.parametrize(
    ("ticks", "settings"), [(400_000, {}), (20_000, {"batch": 24, "workers": 2}), (100_000, {"window": 4})], ids=str
)
def test_ctrl_c_stops_a_run_at_a_whole_tick(ticks, settings, rng):
    members = (settings["batch"],) if "batch" in settings else ()
    base, observed = rng.normal(size=(ticks, *members, 8)), rng.normal(size=(ticks, *members, 5))
    r, unbroken = cc.OnlineReconciler(TREE, **settings), cc.OnlineReconciler(TREE, **settings)

    def press_once_started():
        while not r.ticks:
            threading.Event().wait(0.001)
        _thread.interrupt_main()

    threading.Thread(target=press_once_started, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        r.run(base, observed)
    assert 0 < r.ticks < ticks
    unbroken.run(base[: r.ticks], observed[: r.ticks])
    assert_identical(r.step(base[0], observed[0]), unbroken.step(base[0], observed[0]))
