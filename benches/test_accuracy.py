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
MISSES_COVERAGE = "california, raw days"  # held out, so no constant may be moved for it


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
    assert m.ticks < 8000 or m.worst_level < 2


@pytest.mark.parametrize(("group", "name"), [(group, name) for group in GROUPS for name in GROUPS[group]])
def test_coverage(group, name, request):
    request.applymarker(pytest.mark.xfail(name == MISSES_COVERAGE, reason="a known miss: see docs/accuracy.md"))
    assert (measured(group, name).coverage > NOMINAL - 3).all()


@pytest.mark.parametrize("group", GROUPS)
def test_mean(group, report):
    """Without market, whose gain would swamp the others."""
    each = [measured(group, name) for name in GROUPS[group] if name != "market"]
    batch, gain, pinball = (np.mean([getattr(m, name) for m in each]) for name in ("batch", "gain", "pinball"))
    cells = {"Best_batch": f"{batch:.2f}", "Gain": f"{gain:.2f}", "Pinball": f"{pinball:.3f}"}
    report(f"Accuracy, {group}", Stream="**Mean**", Ticks="", **cells, Against_own="", Coverage="")
    assert gain > (2.85 if group == "main" else batch)
    assert pinball < 0.88


def test_samples_match_the_variances(report):
    """At each stream's last complete forecast, for its first horizon."""
    for name in ("france", "flu", "labour", "wiki2", "tourism", "zones-1h"):
        stream = streams.MAIN[name]()
        last = np.flatnonzero(~np.isnan(stream.base).any(axis=(1, 2)))[-1]
        r = stream.reconciler(full_covariance=True)
        r.run(stream.base[:last], stream.observed[:last])
        f = r.step(stream.base[last], stream.observed[last])[0]
        gaps = abs(np.sqrt(f.covariance().diagonal() / f.variance) - 1)
        report("Samples", Stream=name, Median_gap=f"{np.median(gaps):.1%}", Largest_gap=f"{gaps.max():.1%}")
        assert np.median(gaps) < 0.05


def test_a_warm_start_on_short_streams(report):
    """Over the first eight ticks, where it matters, and over all of them."""
    results = []
    for build in (streams.GUIDING | streams.HELD_OUT).values():
        if (stream := build()).fitted_errors is None or len(stream.base) > 200:
            continue
        warm, early = stream.reconciler(), stream._replace(base=stream.base[:8], outcome=stream.outcome[:8])
        warm.warm_start(stream.fitted_errors[2 * stream.season :])
        results.append(
            [
                (yardstick.gain(early, f.mean[:8]), yardstick.gain(stream, f.mean), covered(early, f[:8]))
                for f in (stream.run(), stream.run(warm))
            ]
        )
    for start, (early, whole, held) in zip(("cold", "warm"), means := np.mean(results, axis=0), strict=True):
        cells = {"Early_gain": f"{early:.2f}", "Gain": f"{whole:.2f}", "Early_outcomes_in_a_90_interval": f"{held:.0%}"}
        report(f"Warm start, {len(results)} short streams", Start=start, **cells)
    assert means[1, 0] > means[0, 0]
    assert means[1, 2] > 0.87


def covered(stream, f):
    lower, upper = f.interval(0.9)
    return np.mean((lower <= stream.outcome) & (stream.outcome <= upper))
