"""Fleets, threads, forks and Ctrl-C."""

import _thread
import multiprocessing
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cohercast as cc
from benches.synthetic import DAY, TREE, random_hierarchy, stream
from tests.twins import assert_identical


def fleet(h, members, ticks):
    streams = [stream(h, ticks, seed=member) for member in range(members)]
    return (np.stack([one[part] for one in streams], axis=1) for part in (0, 1))


@pytest.mark.parametrize(
    "settings", [{}, {"forgetting": 0.99, "strength": 1}, {"window": 5}, {"window": 5, "strength": "mint"}], ids=str
)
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


def troubled_fleet(h, members, ticks):
    """Each member has its own troubles, so that no two lanes take the same branches."""
    rng = np.random.default_rng(1)
    base, observed = fleet(h, members, ticks)
    extra = {
        "regressors": rng.normal(size=(ticks, members, 2)),
        "row_variance": rng.uniform(0.5, 2, (ticks, members)),
    }
    series = observed.reshape(ticks, members, -1)
    for values in (base, series, extra["regressors"]):
        values[rng.random(values.shape) < rng.choice([0, 0.001, 0.02], (members, 1))] = np.nan
        values[rng.random((ticks, members)) < rng.choice([0, 0.03], members)] = np.nan
        values[rng.random(values.shape) < rng.choice([0, 0.002], (members, 1))] *= 1e4
    base[:40, 1] = base[:, 2, 0] = series[20:, 3, 0] = np.nan
    base[100:200, 4] = series[100:200, 4] = 0
    series[150:, 5] *= 30
    series[1, 6] *= 1e3
    base[70, 7, 0] = series[90, -1] = extra["regressors"][110, 0] = extra["row_variance"][130, 8] = np.inf
    return base, observed, extra


SHAPES = {
    "pair": cc.Hierarchy.from_edges({"total": ["north", "south"]}),
    "day": DAY,
    "11 x 13": random_hierarchy(11, 13),
    "sparse": cc.Hierarchy.from_matrix(np.kron(np.eye(18), [1, 0.7])),
    "reordered": cc.Hierarchy.from_constraints([[1, -1, -1, 0, 0, 0], [0, 0, 0, 1, -1, -2]]),
    "cross-temporal": TREE.cross(cc.Hierarchy.temporal([2, 1])),
}
SETTINGS = [
    {},
    {"forgetting": 0.99, "strength": "mint", "full_covariance": True, "nonnegative": True},
    {"forgetting": 0.99, "prior": cc.Prior(2.0, 0.1), "intervals": "plain"},
    {"forgetting": 0.99, "strength": 3, "intervals": "plain"},
    {"forgetting": 0.9, "strength": 3, "prior": "bottom_up", "update_every": 3, "intervals": "plain"},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("name", SHAPES)
def test_members_in_lanes_give_a_lone_reconcilers_bits(name, settings, isa):
    h, members = SHAPES[name], 15
    base, observed, extra = troubled_fleet(h, members, 400)
    r = cc.OnlineReconciler(h, batch=members, **settings)
    early = r.run(base[:333], observed[:333], **{key: values[:333] for key, values in extra.items()})
    r = pickle.loads(pickle.dumps(r))
    late = r.run(base[333:], observed[333:], **{key: values[333:] for key, values in extra.items()})
    assert (r._model.group > 1) == ("intervals" in settings)
    assert early.skipped.sum() == 4
    base[:333][early.skipped] = observed[:333][early.skipped] = np.nan
    extra["regressors"][:333][early.skipped] = extra["row_variance"][:333][early.skipped] = 1
    for member in range(members):
        lone = cc.OnlineReconciler(h, **settings)
        f = lone.run(base[:, member], observed[:, member], **{key: values[:, member] for key, values in extra.items()})
        for part in ("mean", "variance", "degrees_of_freedom"):
            assert_array_equal(np.r_[getattr(early, part), getattr(late, part)][:, member], getattr(f, part))
        assert_array_equal(r.weights(member=member).theta, lone.weights().theta)


@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[3]], ids=str)
def test_members_in_lanes_observe_issue_and_predict_as_lone_reconcilers_do(settings, isa):
    base, observed, _ = troubled_fleet(TREE, 15, 200)
    base = np.stack([base, base[::-1]], axis=2)
    r, lone = (
        cc.OnlineReconciler(TREE, [1, 3], batch=15, **settings),
        [cc.OnlineReconciler(TREE, [1, 3], **settings) for _ in range(15)],
    )
    for t in range(200):
        r.observe(observed[t])
        predicted, issued = r.predict(base[t]), r.issue(base[t])
        assert_array_equal(issued.skipped, np.isinf(observed[t]).any(axis=1) | predicted.skipped)
        for member, alone in enumerate(lone):
            alone.observe(None if np.isinf(observed[t, member]).any() else observed[t, member])
            if not predicted.skipped[member]:
                assert_array_equal(predicted.mean[member], alone.predict(base[t, member]).mean)
            if not issued.skipped[member]:
                assert_array_equal(issued.variance[member], alone.issue(base[t, member]).variance)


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


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_while_a_helper_waits_or_ends_does_not_hang():
    base, observed, _ = stream(TREE, 1)
    windowed = cc.OnlineReconciler(TREE, window=3, strength="mint")  # its caller leaves all of the work to a helper
    for pause in np.linspace(0, 4e-4, 40):
        windowed.step(base[0], observed[0])
        time.sleep(pause)
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(int(np.isnan(windowed.step(base[0], observed[0]).mean).any()))
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="lists threads as Linux does")
def test_helpers_end_when_the_work_does():
    before = set(os.listdir("/proc/self/task"))
    cc.OnlineReconciler(TREE, batch=4096, workers=64).run(np.ones((20, 4096, 8)), None)
    deadline = time.monotonic() + 60
    while (left := set(os.listdir("/proc/self/task")) - before) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not left


def test_many_short_calls_from_several_threads_share_the_helpers(rng):
    base, observed = rng.normal(size=(300, 512, 8)), rng.normal(size=(300, 512, 5))
    expected = cc.OnlineReconciler(TREE, batch=512).run(base, observed).mean

    def stepped(workers):
        r, means = cc.OnlineReconciler(TREE, batch=512, workers=workers), []
        for t in range(300):
            means.append(r.step(base[t], observed[t]).mean)
            time.sleep(t % 3 * 1e-4)  # so that some helpers are just leaving
        return means

    with ThreadPoolExecutor(3) as pool:
        for means in pool.map(stepped, [2, 3, 5]):
            assert_array_equal(means, expected)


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


def test_no_tick_is_lost_while_the_first_quantiles_enlarge_the_state():
    (base, observed, _), r, others = stream(TREE, 1), cc.OnlineReconciler(TREE), []

    class Late:
        """Another thread steps while this is being read."""

        def __array__(self, *_, **__):
            with ThreadPoolExecutor(1) as pool:
                others.append(pool.submit(r.step, base[0], observed[0]))
            return base[0]

    r.step(Late(), observed[0], base_quantiles={0.9: base[0] + 1})
    assert others
    assert r.ticks == 1 + sum(other.exception() is None for other in others)


@pytest.mark.parametrize(
    ("ticks", "settings"),
    [(100_000, {}), (6000, {"batch": 24, "workers": 2}), (100_000, {"window": 4, "strength": "mint"})],
    ids=str,
)
@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_stops_a_run_at_a_whole_tick(ticks, settings, rng):
    members = (settings["batch"],) if "batch" in settings else ()
    base, observed = rng.normal(size=(ticks, *members, 60)), rng.normal(size=(ticks, *members, 10))
    r, unbroken = (cc.OnlineReconciler(random_hierarchy(50, 10), **settings) for _ in range(2))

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
