"""Each row's contenders take turns, and each keeps its best turn, so that a busy machine favours none."""

from collections import defaultdict

import numpy as np
import pytest

from benches import batch_workloads  # noqa: F401 (adds its rows)
from benches.timing import duration, seconds
from benches.workloads import ROWS, numbers_of

SECONDS_PER_ROW = 2.5


def verdict(contender, ratio):
    if contender.name.startswith("floor"):
        return f"{contender.name} is {ratio:.0%} of it"
    target = (
        "" if contender.target is None else f" (target {contender.target:.3g}{', missed' * (ratio < contender.target)})"
    )
    return f"{contender.name} **{ratio:.3g}x**{target}"


@pytest.mark.parametrize("name", ROWS)
def test_row(name, benchmark, timed, report):
    if not timed and "10,000,000" in name:
        pytest.skip("the smaller sizes execute the same code")
    unit, generate = ROWS[name]
    contenders, times = list(generate()), defaultdict(list)

    def take_turns():
        for contender in contenders:
            times[contender.name].append(seconds(contender.call, 0.02 * timed) / contender.units)

    take_turns()
    assert list(times) == ["cohercast", *(other.name for other in contenders[1:])]
    if (numbers := numbers_of(benchmark.pedantic(contenders[0].call, rounds=3))) is not None:
        assert np.isfinite(numbers).mean() > 0.9  # gaps take short cuts, which are not what a row times
    if timed:
        turn = seconds(take_turns)
        for _ in range(max(1, min(30, int(SECONDS_PER_ROW / turn)))):
            take_turns()
        best = {name: min(turns) for name, turns in times.items()}
        benchmark.extra_info.update(best)
        others = "; ".join(verdict(other, best[other.name] / best["cohercast"]) for other in contenders[1:])
        report("Speed", Work=name, Time=f"{duration(best['cohercast'])} per {unit}", Others_as_multiples_of_that=others)
