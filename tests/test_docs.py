"""Every example in the docstrings, the README, the manual and examples/ runs, and so do those of release 0.1.0."""

import doctest
import importlib
import os
import pkgutil
import re
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cohercast as cc

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.DOTALL | re.MULTILINE


def python_blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), FENCED)


def test_docstrings():
    names = [
        module.name for module in pkgutil.walk_packages(cc.__path__, "cohercast.") if "._kernels." not in module.name
    ]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 30


def words(text, number=float):
    return [number(float(word)) if re.fullmatch(r"-?\d+\.\d+", word) else word for word in text.split()]


def run_examples(page, capsys):
    """A page's Python runs in one namespace, and then its `cohercast` commands.

    A block of text straight after a block of Python is what that prints, near enough to outlast a retuned default.
    """
    namespace = {}
    for block, shown in re.findall(r"^```python\n(.*?)^```(?:\s+```text\n(.*?)^```)?", page.read_text(), FENCED):
        if "statsforecast" not in block:  # those run in an environment of their own, in test_packaging.py
            exec(block, namespace)
            printed = capsys.readouterr().out
            assert not shown or words(printed) == words(shown, partial(pytest.approx, rel=0.02, abs=0.02)), printed
    for block in python_blocks(page, "sh"):
        if block.startswith("cohercast"):
            subprocess.run(["sh", "-ec", block], check=True)


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.usefixtures("empty_folder")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages(page, capsys):
    run_examples(page, capsys)
    for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.usefixtures("empty_folder")
@pytest.mark.parametrize(
    "name",
    [
        "README",
        "batch",
        "embedding",
        "frames",
        "online",
        "scoring",
        pytest.param("command-line", marks=pytest.mark.slow),
    ],
)
def test_released_pages(name, released, capsys):
    page = released / ("README.md" if name == "README" else f"docs/{name}.md")
    assert python_blocks(page)
    run_examples(page, capsys)


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [
        name
        for name in (*cc.__all__, *cc.frames.__all__, *cc.report.__all__)
        if not re.search(rf"[`.]{name}\b", reference)
    ] == []


def write_load(path, hours, rng):
    load = 50 + 9 * np.sin(np.arange(hours) * np.pi / 12)[:, None] + rng.normal(size=(hours, 2)).cumsum(axis=0) / 3
    pd.DataFrame(load, pd.date_range("2024-01-01", periods=hours, freq="h", name="time"), ["a", "b"]).to_csv(path)


@pytest.mark.parametrize(
    ("script", "options"), [("heat_study", ["--train", "500"]), ("predictability_study", ["--horizon", "24"])]
)
def test_studies(script, options, tmp_path, monkeypatch, capsys, rng):
    write_load(tmp_path / "load.csv", 2400, rng)
    monkeypatch.setattr(sys, "argv", [script, str(tmp_path / "load.csv"), str(tmp_path / "pictures"), *options])
    runpy.run_path(str(ROOT / f"examples/{script}.py"), run_name="__main__")
    assert "scp" in capsys.readouterr().out
    assert len(list((tmp_path / "pictures").glob("*.png"))) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("empty_folder")
@pytest.mark.parametrize("name", ["heat-study", "predictability-study"])
def test_released_study_commands(name, released, rng):
    """The commands as they were printed, on made-up files of the names that they give."""
    (commands,) = python_blocks(released / f"docs/{name}.md", "sh")
    Path("examples").symlink_to(ROOT / "examples")
    files = re.findall(r"\S+\.csv", commands)
    for file in files:
        write_load(file, 11_000, rng)
    subprocess.run(["sh", "-ec", commands], check=True)
    assert len(list(Path("pictures").glob("*.png"))) == 2 * len(files)
