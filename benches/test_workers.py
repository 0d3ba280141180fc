"""Two workers against one. Turns are long, because a virtual machine is slow to give an idle core its own hardware."""

import os
from functools import partial

import pytest

import cohercast as cc
from benches.timing import fastest
from benches.workloads import ALL_CORES, fleet, noise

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


@pytest.mark.usefixtures("all_cores")
@pytest.mark.parametrize("name", WORK)
def test_two_workers(name, timed, report):
    calls = [WORK[name](workers) for workers in (1, 2)]
    turns = [[fastest(call, 30 if timed else 1) for call in calls] for _ in range(4 if timed else 1)]
    one, two = map(min, zip(*turns, strict=True))
    if timed:
        report(
            "Two workers",
            Work=name,
            Speedup=f"**{one / two:.2f}x** (target {TARGET}{', missed' * (one / two < TARGET)})",
        )
