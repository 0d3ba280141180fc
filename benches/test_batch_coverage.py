"""Batch intervals on public data, from the folder that COHERCAST_DATA names."""

import pytest

from benches.batch_coverage import SERIES, by_horizon, by_level, flu
from benches.real_cases import CASES, MORE_CASES
from tests.conftest import data  # noqa: F401


def checked_span(shares):
    """The range of the shares that 90% intervals held. None may miss thrice as often as it should, or never."""
    assert 0.7 <= shares.min() <= shares.max() < 1
    return f"{100 * shares.min():.0f}-{100 * shares.max():.0f}"


@pytest.mark.parametrize("name", CASES | MORE_CASES)
def test_levels(name, data, report):  # noqa: F811
    case, rows = (CASES | MORE_CASES)[name](data), 60 if name == "tourism" else 2000
    spans = {method: checked_span(by_level(case, rows, method)) for method in ("mint_shrink", "ols", "bottom_up")}
    report("Batch intervals by level", Case=name, Rows=f"{rows:,}", **spans)


@pytest.mark.parametrize("name", SERIES)
def test_horizons(name, data, report):  # noqa: F811
    alone, together = (checked_span(by_horizon(data, name, together)) for together in (False, True))
    shares = checked_span(by_horizon(data, name, False, "top_down", proportions="average_proportions"))
    cells = {"Each_alone": alone, "Together": together, "Historical_shares,_alone": shares}
    report("Batch intervals by horizon", Data=name, Horizons=SERIES[name][1], **cells)


@pytest.mark.parametrize("team", ["FluSight-ensemble", "PSI-PROF"])
def test_flu(team, data, report):  # noqa: F811
    spans = {method: checked_span(flu(data, method, team)) for method in ("mint_shrink", "ols", "bottom_up")}
    report("Batch intervals on flu", Team=team, **spans)
