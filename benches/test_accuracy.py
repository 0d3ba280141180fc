"""Default settings against refitted MinT on public data, from the folder that COHERCAST_DATA names."""

import os
from pathlib import Path

import pytest

import cohercast as cc
from benches.real_cases import CASES, MORE_CASES, refitted_mint


@pytest.mark.skipif(
    not os.environ.get("COHERCAST_DATA"), reason="COHERCAST_DATA does not name the folder of public data sets"
)
@pytest.mark.parametrize("name", CASES | MORE_CASES)
def test_case(name, timed, report):
    case = (CASES | MORE_CASES)[name](Path(os.environ["COHERCAST_DATA"]))
    forecast = case.run()
    mint, ours = (
        cc.evaluate(f, case.base, case.outcome, case.skip)["rrmse"].mean() for f in (refitted_mint(case), forecast)
    )
    table = cc.coverage(forecast, case.outcome, case.skip, (0.8, 0.9, 0.95))
    worst = 100 * max(table["coverage"] - table["nominal"], key=abs)
    if timed:
        report(
            "Accuracy",
            Case=name,
            Refitted_MinT=f"{mint:.2f}",
            Default=f"{ours:.2f}",
            Worst_coverage_error=f"{worst:+.1f}",
        )
