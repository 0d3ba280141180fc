"""Long and large runs."""

import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import psutil
import pytest

import cohercast as cc
from benches.soak import CHUNK, chunks
from benches.synthetic import TREE, retail, stream
from tests import twins

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("settings", [{}, {"forgetting": 0.99, "strength": 2.0}], ids=str)
def test_a_hundred_million_ticks(settings):
    """In a new process: in a heap that other tests have left ragged, even a steady loop's memory creeps up."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(soak, settings).result()


def soak(settings):
    r, out, memory = cc.OnlineReconciler(TREE, **settings), None, []
    for base, observed, expected_gaps in chunks(100_000_000 // CHUNK):
        out = r.run(base, observed, out=out)
        assert np.array_equal(~np.isfinite(out.mean), expected_gaps)
        assert np.array_equal(~(np.isfinite(out.variance) & (out.variance >= 0))[9:], expected_gaps[9:])
        memory.append(psutil.Process().memory_info().rss)
    assert max(memory[-100:]) < max(memory[:100]) + 10e6

    base, observed, outcome = stream(TREE, 100_000)
    f = r.run(base, observed)
    if settings:
        theta, _ = twins.one_shot(TREE, base[:-1], outcome[:-1], **settings)
        twins.assert_close(r.weights().theta, theta, 1e-8)
        twins.assert_close(f.mean[-1], twins.corrected(TREE, base[-1], theta), 1e-8)
    fresh = cc.OnlineReconciler(TREE, **settings).run(base, observed)
    assert np.std((f.mean - outcome)[10_000:]) < 1.01 * np.std((fresh.mean - outcome)[10_000:])


def peak_of(work):
    tracemalloc.start()
    result = work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, peak


def test_a_4_gb_memory_mapped_file_is_scored_in_place(tmp_path, rng):
    stored = np.lib.format.open_memmap(tmp_path / "windows.npy", "w+", "f", (750_000, 192, 7))
    stored[::1000] = rng.normal(size=(750, 192, 7))  # the rest is a hole in the file
    assert stored.nbytes > 4e9
    scores, peak = peak_of(lambda: cc.score(stored[:, :96], stored[:, 96:], axis=1))
    assert peak - 4 * scores.scp.nbytes < 200e6
    summary = cc.Summary()
    assert peak_of(lambda: summary.update(stored[:, :96], stored[:, 96:], axis=1))[1] < 200e6
    assert summary.overall()["mean"][0] == pytest.approx(scores.scp[::1000].mean())


def test_retail_size_in_batch_and_online():
    h = retail(3049)
    base, observed, outcome = stream(h, 400)
    f, peak = peak_of(lambda: cc.reconcile(base[-28:], h, residuals=outcome[:365] - base[:365]))
    assert peak < 1e9
    online, peak = peak_of(lambda: cc.OnlineReconciler(h, window=365).run(base, observed))
    assert peak < 3e9
    for mean in (f.mean, online.mean[-28:]):
        twins.assert_close(mean, h.aggregate(mean[:, -30_490:]), 1e-12)
        assert np.std((mean - outcome[-28:])[:, -30_490:]) < np.std((base - outcome)[-28:, -30_490:])
