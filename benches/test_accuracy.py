"""The default against the batch methods and conformal quantiles, on the streams of streams.py."""

import os
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from benches import streams, yardstick

pytestmark = pytest.mark.skipif(
    not os.environ.get("COHERCAST_DATA"), reason="COHERCAST_DATA does not name the folder of public data sets"
)
GROUPS = {"main": streams.MAIN, "guiding": streams.GUIDING, "held out": streams.HELD_OUT}
NOMINAL = 100 * np.array(yardstick.LEVELS)


@cache
def measured(group, name):
    stream = GROUPS[group][name]()
    f, means = stream.run(), yardstick.batch_means(stream)
    gains = {method: yardstick.gain(stream, mean) for method, mean in means.items()}
    rival = yardstick.conformal(stream, means["mint_shrink"])
    own = np.nan
    if stream.quantiles:
        p = list(stream.quantiles)
        own = yardstick.pinball_ratio(stream, f.quantile(p), np.array(list(stream.quantiles.values())), p)
    overall, by_level = yardstick.coverage(stream, f)
    return SimpleNamespace(
        ticks=len(stream.base),
        method=max(gains, key=gains.get),
        batch=max(gains.values()),
        gain=yardstick.gain(stream, f.mean),
        pinball=yardstick.pinball_ratio(stream, f.quantile(yardstick.PROBABILITIES), rival),
        own=own,
        coverage=overall,
        worst_level=abs(by_level - NOMINAL[:, None]).max(),
    )


@pytest.mark.parametrize(("group", "name"), [(group, name) for group in GROUPS for name in GROUPS[group]])
def test_stream(group, name, report):
    m = measured(group, name)
    report(
        f"Accuracy, {group}",
        Stream=name,
        Ticks=f"{m.ticks:,}",
        Best_batch=f"{m.batch:.2f} {m.method}",
        Gain=f"{m.gain:.2f}",
        Pinball=f"{m.pinball:.2f}",
        Against_own="" if np.isnan(m.own) else f"{m.own:.2f}",
        Coverage=" / ".join(f"{share:.0f}" for share in m.coverage),
    )
    assert m.gain > (max(-0.25, m.batch - 1) if group == "main" else -0.75)
    assert m.pinball < 0.98
    assert not m.own > 1
    assert (m.coverage > NOMINAL - 3).all()
    assert m.ticks < 8000 or m.worst_level < 2


@pytest.mark.parametrize("group", GROUPS)
def test_mean(group, report):
    """Without market, whose gain would swamp the others."""
    each = [measured(group, name) for name in GROUPS[group] if name != "market"]
    batch, gain, pinball = (np.mean([getattr(m, name) for m in each]) for name in ("batch", "gain", "pinball"))
    cells = {"Best_batch": f"{batch:.2f}", "Gain": f"{gain:.2f}", "Pinball": f"{pinball:.3f}"}
    report(f"Accuracy, {group}", Stream="**Mean**", Ticks="", **cells, Against_own="", Coverage="")
    assert gain > (2.85 if group == "main" else batch)
    assert pinball < 0.88


def test_a_warm_start_helps_short_streams(report):
    results = []
    for name, build in (streams.GUIDING | streams.HELD_OUT).items():
        if "quarters" in name or name == "national accounts":
            stream, gains = build(), []
            warm = stream.reconciler()
            warm.warm_start(stream.fitted_errors[2 * stream.season :])
            for f in (stream.run(), stream.run(warm)):
                gains.append(yardstick.gain(stream, f.mean))
            first = stream._replace(outcome=stream.outcome[:8])
            results.append([*gains, yardstick.coverage(first, f[:8])[0][1]])
    cold, warm, held = np.mean(results, axis=0)
    helped = sum(row[1] > row[0] for row in results)
    cells = {"Cold": f"{cold:.2f}", "Warm": f"{warm:.2f}", "Helped": f"{helped} of {len(results)}"}
    report("Warm start, quarterly streams", **cells, First_eight_ticks_covered=f"{held:.0f}")
    assert warm > cold
