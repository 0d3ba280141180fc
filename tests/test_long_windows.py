"""Windows that are scored one at a time, lengths with large prime factors, and forks while scoring."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import csd

import cohercast as cc
from tests.test_scoring import assert_equals_numpy


@pytest.mark.parametrize(
    "segment", [256, 257, 17**2, 17 * 19, 375, 521, 16 * 53, 2 * 23**2, 1001, 4096, 1250, 2 * 599, 7589]
)
def test_long_windows_equal_numpy(segment, rng):
    x, y, f = rng.normal(size=(3, 3, 4 * segment + 3)).cumsum(axis=-1)
    assert_equals_numpy(cc.score(x, y, f), x, y, f)


@pytest.mark.parametrize("segment", [293, 2 * 307, 17 * 331])
def test_spectra_of_segments_with_a_large_prime_factor_equal_scipy(segment, rng):
    x, y = rng.normal(size=(2, 9, 2 * segment + 1))
    x, y = x - x.mean(axis=1, keepdims=True), y - y.mean(axis=1, keepdims=True)
    expected = csd(x, y, nperseg=segment, detrend=False, noverlap=-(-segment // 2))[1]
    assert_allclose(cc.welch(x, y, segment=segment).sxy, expected, atol=1e-11)


@pytest.mark.parametrize("segment", [2, 9, 24, 34, 75, 128])
@pytest.mark.parametrize("difference", [False, True])
def test_a_lone_instance_scores_as_it_does_among_others(segment, difference, rng):
    x, y, f = rng.normal(size=(3, 16, 701)).astype("f")
    y[1, 5], y[2] = np.nan, 7
    options = {"segment": segment, "difference": difference, "bands": 3}
    together = cc.score(x[:, 40:], y, f, **options).columns()
    for i in range(3):
        for name, value in cc.score(x[i, 40:], y[i], f[i], **options).columns().items():
            assert_allclose(value, together[name][i], rtol=1e-9, atol=1e-12, err_msg=name)


FORKS = """
import os, signal, threading
import numpy as np
import cohercast as cc

x = np.random.default_rng(0).normal(size=(4, 3000))
def score_for_ever():
    while True:
        for length in range(100, 3000):
            cc.score(x[:, :length], x[:, :length]).adjusted_share

threading.Thread(target=score_for_ever, daemon=True).start()
for length in range(50, 65):
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit(int(not np.allclose(cc.score(x[:, :length], x[:, :length]).adjusted_share, 1)))
    if os.waitpid(child, 0)[1]:
        os._exit(1)
import pyfftw
os._exit(int(not np.allclose(pyfftw.interfaces.numpy_fft.fft(x), np.fft.fft(x))))
"""


def test_a_child_forked_while_another_thread_scores_can_score():
    subprocess.run([sys.executable, "-c", FORKS], check=True)
