"""Keeps the run on one core, and prints the tables that docs/performance.md holds."""

import os

import pytest

from benches.workloads import ALL_CORES

if ALL_CORES:
    os.sched_setaffinity(0, {min(ALL_CORES)})
SECTIONS = {}


@pytest.fixture
def report():
    """report(heading, **cells) adds a row to a table that is printed at the end."""
    return lambda heading, **cells: SECTIONS.setdefault(heading, []).append(cells)


@pytest.fixture
def timed(pytestconfig):
    """False under --benchmark-disable, which only checks that everything executes."""
    return not pytestconfig.getoption("benchmark_disable")


def pytest_terminal_summary(terminalreporter):
    for heading, rows in SECTIONS.items():
        names = [name.replace("_", " ") for name in rows[0]]
        terminalreporter.write_line(f"\n### {heading}\n")
        for cells in (names, ["---"] * len(names), *(row.values() for row in rows)):
            terminalreporter.write_line("| " + " | ".join(map(str, cells)) + " |")
