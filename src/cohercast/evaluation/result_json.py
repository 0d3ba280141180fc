"""The JSON form of a summary. docs/formats.md specifies it."""

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cohercast._checks import whole_number
from cohercast.evaluation import quantities
from cohercast.evaluation.tally import Tally
from cohercast.predictability.bands import Bands
from cohercast.predictability.grid import Grid
from cohercast.predictability.results import Scores, row_count

FORMAT, VERSION = "cohercast result", 1
STRETCHES = 128
MOST_STRATA = 100
_LARGEST_FILE = 2**28
_MOST_CELLS = 2**26


def describe(grid: Grid) -> dict[str, Any]:
    window = hashlib.sha256(grid.window).hexdigest()[:16] if isinstance(grid.window, bytes) else str(grid.window)
    bands = Bands((), ()) if grid.bands is None else grid.bands
    return {
        "length": grid.length,
        "segment": grid.segment,
        "hop": grid.hop,
        "window": window,
        "difference": grid.difference,
        "bands": list(bands.names),
        "band_edges": list(bands.edges),
    }


def empty_tallies(settings: Mapping[str, Any], models: tuple[str, ...]) -> tuple[Tally, Tally]:
    bands, strata = len(settings["bands"]), settings["strata"] + 1
    if STRETCHES * strata * (len(models) + 1) * (bands + 5) * 2 > _MOST_CELLS:
        raise ValueError(f"{len(models)} models by {bands} bands by {strata - 1} strata are too many for one summary")
    grid = Grid(6, 2, 1, "hann", Bands((), tuple(settings["bands"])), False)
    nothing = Scores(np.zeros((row_count(grid, len(models)), 0)), grid, models)
    timed, untimed = quantities.timed(nothing, np.zeros(0)), quantities.untimed(nothing)
    return Tally(list(timed), strata, STRETCHES), Tally(list(untimed), strata, 1)


def encode(
    settings: Mapping[str, Any], models: tuple[str, ...], windows: int, tallies: tuple[Tally, Tally], tables: Any
) -> str:
    sums = [{name: tally.cells[:, :, i].ravel().tolist() for name, i in tally.index.items()} for tally in tallies]
    document = {"format": FORMAT, "version": VERSION, "settings": settings, "model_names": models, **tables}
    document["sums"] = {"windows": windows, "width": tallies[0].width, "timed": sums[0], "untimed": sums[1]}
    lines = (
        f"{json.dumps(name)}: {json.dumps(_without_nan(value), allow_nan=False)}" for name, value in document.items()
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


def decode(path: Path) -> tuple[dict[str, Any], tuple[str, ...], int, tuple[Tally, Tally]]:
    if path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"{path} is larger than the limit of {_LARGEST_FILE // 2**20} MiB for a result")
    try:
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f'it lacks "format": "{FORMAT}"')
        if whole_number("version", document["version"]) > VERSION:
            raise ValueError(f"its format version {document['version']} is newer than {VERSION}; upgrade cohercast")
        return _build(document, path.stat().st_size)
    except KeyError as error:
        raise ValueError(f"{path} is not a valid cohercast result: it lacks {error}") from None
    except (ValueError, TypeError, RecursionError, OverflowError) as error:
        raise ValueError(f"{path} is not a valid cohercast result: {error}") from None


def _build(document: dict[str, Any], size: int) -> tuple[dict[str, Any], tuple[str, ...], int, tuple[Tally, Tally]]:
    given, sums, models = document["settings"], document["sums"], tuple(map(str, document["model_names"]))
    settings: dict[str, Any] = {
        name: whole_number(name, given[name]) for name in ("stride", "strata", "length", "segment", "hop")
    }
    settings |= {"window": str(given["window"]), "difference": bool(given["difference"])}
    settings |= {"bands": list(map(str, given["bands"])), "band_edges": list(map(float, given["band_edges"]))}
    if len(set(models)) < len(models):
        raise ValueError("a model's name is repeated")
    if STRETCHES * settings["strata"] * (len(models) * (5 + len(settings["bands"])) + 6) > size:
        raise ValueError("it claims more sums than it could hold")
    tallies = empty_tallies(settings, models)
    for tally, stored in zip(tallies, (sums["timed"], sums["untimed"]), strict=True):
        for name, i in tally.index.items():
            tally.cells[:, :, i] = np.array(stored[name], float).reshape(tally.most, -1, 2)
        counts = tally.cells[..., 1]
        if not ((counts >= 0) & (counts < 2**53)).all():
            raise ValueError("a count is negative or missing")
    if not (np.abs(tallies[0].cells) < 1e300).all() or not (np.abs(tallies[1].pairs("flat_history")) < 2**53).all():
        raise ValueError("a sum is not finite")
    tallies[0].width = whole_number("width", sums["width"], most=2**56)
    if tallies[0].width.bit_count() != 1:
        raise ValueError("its width is not a power of two")
    return settings, models, whole_number("windows", sums["windows"], 0, 2**62), tallies


def _without_nan(value: Any) -> Any:
    if isinstance(value, float):
        return (int(value) if value.is_integer() and abs(value) < 2**53 else value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {name: _without_nan(item) for name, item in value.items()}
    return [_without_nan(item) for item in value] if isinstance(value, list | tuple) else value
