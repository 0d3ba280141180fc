"""One object used from several threads at once: each call counts in full, or is refused and changes nothing."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import cohercast as cc
from benches.synthetic import TREE, retail, stream
from tests.twins import assert_identical

THREADS = 4


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def at_once(work):
    """What work(thread) gave in each thread."""
    barrier = threading.Barrier(THREADS)
    with ThreadPoolExecutor(THREADS, initializer=barrier.wait) as pool:
        return list(pool.map(work, range(THREADS)))


def accepted(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except RuntimeError as error:
        if "in use by another thread" in str(error):
            return False
        raise
    return True


@pytest.mark.parametrize("settings", [{}, {"window": 4}, {"feedback": True}], ids=str)
def test_steps_and_saves_of_one_reconciler(settings):
    base, observed, _ = stream(TREE, 1)
    shared, serial = (cc.OnlineReconciler(TREE, **settings) for _ in range(2))

    def work(thread):
        steps = 0
        for turn in range(200):
            steps += accepted(shared.step, base[0], observed[0])
            if turn % 50 == thread:
                accepted(lambda: cc.OnlineReconciler.from_bytes(shared.to_bytes()))
        return steps

    for _ in range(sum(at_once(work))):
        serial.step(base[0], observed[0])
    assert shared.ticks == serial.ticks
    assert_identical(shared.step(base[0], observed[0]), serial.step(base[0], observed[0]))


def test_updates_of_one_frames_reconciler():
    base, _, _ = stream(TREE, THREADS)
    day = pd.DataFrame({"unique_id": TREE.nodes, "cutoff": 0, "ds": 1})
    live = cc.frames.Reconciler(TREE)
    done = at_once(lambda i: accepted(live.update, day.assign(**{f"model{i}": base[i]})))
    assert sorted(live.memory.models) == [f"model{i}" for i in np.flatnonzero(done)]


def test_updates_of_one_summary(rng):
    x, y = rng.normal(size=(2, 10, 48))
    summary = cc.Summary()
    done = at_once(lambda _: sum(accepted(summary.update, x, y, x) for _ in range(10)))
    assert summary.counts()["instances"] == 10 * sum(done) > 0


@pytest.mark.parametrize("options", [{}, {"nonnegative": True}], ids=str)
def test_one_fitted_batch_reconciler(options):
    h = retail(10)
    base, _, outcome = stream(h, 60)
    shared, serial = (cc.fit(h, residuals=outcome - base, **options) for _ in range(2))
    rows = base - base.mean()
    for f in at_once(lambda _: shared.apply(rows)):
        assert_array_equal(f.mean, serial.apply(rows).mean)


def test_plans_are_made_used_and_dropped_in_several_threads(rng):
    """There are more lengths than plans are kept for."""
    x, y = rng.normal(size=(2, 9, 400))
    lengths = np.arange(100, 400, 4)

    def work(thread):
        return {n: cc.score(x[:, :n], y[:, :n]).mse_bound for n in np.roll(lengths, 9 * (thread // 2))}

    expected = work(0)
    for found in at_once(work):
        assert_array_equal([found[n] for n in lengths], list(expected.values()))
