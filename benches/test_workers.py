"""Two workers against one, beside two processes that share nothing: those show what the machine has to give.

Turns are long, because a virtual machine is slow to give an idle core its own hardware.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial

import numpy as np
import pytest

import cohercast as cc
from benches.timing import seconds
from benches.workloads import ALL_CORES, fleet, noise, numbers_of

TARGET = 1.7
WORK = {
    "score, N = 96, 100,000 instances": lambda workers: partial(cc.score, *noise(2, 100_000, 96), workers=workers),
    "fleet of 1,024, run": lambda workers: fleet("run", 1024, workers=workers),
    "fleet of 1,024, step": lambda workers: fleet("step", 1024, workers=workers),
    "fleet of 16,384, step": lambda workers: fleet("step", 16_384, 4, workers),
}


@pytest.fixture
def all_cores():
    if not ALL_CORES:
        pytest.skip("this system cannot choose cores")
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, ALL_CORES)
    yield
    os.sched_setaffinity(0, before)


@lru_cache(maxsize=2)
def prepared(name, workers):
    call = WORK[name](workers)
    call()
    return call


def calls_per_second(name, workers, least):
    return 1 / seconds(prepared(name, workers), least)


@pytest.mark.usefixtures("all_cores")
@pytest.mark.parametrize("name", WORK)
def test_two_workers(name, timed, report):
    alone, shared = (numbers_of(WORK[name](workers)()) for workers in (1, 2))
    assert alone is not None
    np.testing.assert_array_equal(alone, shared)
    rate = partial(calls_per_second, name, least=0.4 * timed)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:  # JAX does not survive a fork
        one, two, apart = np.transpose(
            [(rate(1), rate(2), sum(pool.map(rate, [1, 1]))) for _ in range(15 if timed else 1)]
        )
    if timed:
        speedup = np.median(two / one)
        report(
            "Two workers",
            Work=name,
            Speedup=f"**{speedup:.2f}x** (target {TARGET}{', missed' * int(speedup < TARGET)})",
            Two_processes=f"{np.median(apart / one):.2f}x",
        )
