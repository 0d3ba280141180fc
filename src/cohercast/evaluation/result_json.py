"""The JSON form of a summary. docs/formats.md specifies it."""

import base64
import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cohercast._checks import one_of, whole_number
from cohercast.evaluation import result_v1, strata
from cohercast.evaluation.sums import MOST_CELLS, SAMPLED, Sums
from cohercast.evaluation.tally import Tally

FORMAT, VERSION = "cohercast result", 2
_LARGEST_FILE = 2**28
_LARGEST_ARRAY = 2**30  # bytes, unpacked


def encode(sums: Sums, tables: Mapping[str, Any]) -> str:
    stored: dict[str, Any] = {"windows": sums.windows, "names": sums.names, "pearson": sums.pearson}
    stored |= {"remarks": sums.remarks, "sample": _packed(sums.sample, "<f8")}
    for name in MOST_CELLS:
        tally: Tally = getattr(sums, name)
        stored[name] = {"width": tally.width, "groups": tally.groups, "columns": list(tally.columns)}
        stored[name] |= {"keys": _packed(tally.keys, "<i8"), "sums": _packed(list(tally.columns.values()), "<f8")}
    text = as_json(
        {
            "format": FORMAT,
            "version": VERSION,
            "settings": sums.settings,
            "model_names": sums.models,
            **tables,
            "sums": stored,
        }
    )
    if len(text) > _LARGEST_FILE:
        raise ValueError(f"the result would be above the limit of {_LARGEST_FILE // 2**20} MiB; score fewer models")
    return text


def as_json(document: Mapping[str, Any]) -> str:
    """One line for each key, with null for NaN."""
    lines = (f"{json.dumps(name)}: {json.dumps(_plain(value), allow_nan=False)}" for name, value in document.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def decode(path: Path) -> Sums:
    if path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"{path} is larger than the limit of {_LARGEST_FILE // 2**20} MiB for a result")
    try:
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f'it lacks "format": "{FORMAT}"')
        if (version := whole_number("version", document["version"])) > VERSION:
            raise ValueError(f"its format version {version} is newer than {VERSION}; upgrade cohercast")
        models, stored = tuple(map(str, document["model_names"])), document["sums"]
        if len(set(models)) < len(models):
            raise ValueError("a model's name is repeated")
        settings = _settings(result_v1.settings(document["settings"]) if version == 1 else document["settings"])
        windows = whole_number("windows", stored["windows"], 0, 2**62)
        return _checked((result_v1.sums if version == 1 else _sums)(settings, models, windows, stored))
    except KeyError as error:
        raise ValueError(f"{path} is not a valid cohercast result: it lacks {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError, OverflowError, zlib.error) as error:
        raise ValueError(f"{path} is not a valid cohercast result: {error}") from None


def _settings(given: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {name: whole_number(name, given[name]) for name in ("stride", "season", "horizon")}
    kind = one_of("difficulty", given["difficulty"], (strata.REFERENCE, strata.SCP, strata.OWN))
    edges = strata.edges_of(list(given["edges"]), kind)
    settings |= {"difficulty": kind, "strata": len(edges) + 1, "edges": edges, "window": str(given["window"])}
    settings |= {name: bool(given[name]) for name in ("difference", "dated")}
    settings |= {name: list(map(float, given[name])) for name in ("band_edges", "quantiles")}
    segments = {int(length): (int(segment), int(hop)) for length, (segment, hop) in given["segments"].items()}
    return settings | {"bands": list(map(str, given["bands"])), "segments": segments}


def _sums(settings: Mapping[str, Any], models: tuple[str, ...], windows: int, stored: Mapping[str, Any]) -> Sums:
    means, losses, totals, series = (_tally(stored[name]) for name in MOST_CELLS)
    sample = _unpacked(stored["sample"], "<f8").reshape(len(SAMPLED) + len(models), -1)
    names = {int(number): str(name) for number, name in stored["names"].items()}
    remarks = tuple(map(str, stored["remarks"]))
    pearson = {str(name): np.array(r, float).reshape(len(models)).tolist() for name, r in stored["pearson"].items()}
    return Sums(settings, models, windows, means, losses, totals, series, sample, names, remarks, pearson)


def _tally(stored: Mapping[str, Any]) -> Tally:
    keys, names = _unpacked(stored["keys"], "<i8").reshape(4, -1), list(map(str, stored["columns"]))
    sums = _unpacked(stored["sums"], "<f8").reshape(len(names), 2, keys.shape[1])
    columns = {name: (tops, bottoms) for name, (tops, bottoms) in zip(names, sums, strict=True)}
    return Tally(keys, columns, stored["width"], stored["groups"])


def _checked(sums: Sums) -> Sums:
    for tally in (sums.means, sums.losses, sums.totals, sums.series):
        width, groups = whole_number("width", tally.width, most=2**62), whole_number("groups", tally.groups, 0)
        if width.bit_count() != 1 or groups.bit_count() > 1 or tally.keys.min(initial=0) < 0:
            raise ValueError("a width is not a power of two, or a key is negative")
        if not all(
            ((np.abs(tops) < 1e300) & (bottoms >= 0) & (bottoms < 1e300)).all()
            for tops, bottoms in tally.columns.values()
        ):
            raise ValueError("a sum is not finite, or a count is negative")
    return sums


def _packed(values: Any, kind: str) -> str:
    return base64.b64encode(zlib.compress(np.asarray(values, kind).tobytes(), 1)).decode()


def _unpacked(text: str, kind: str) -> NDArray[Any]:
    stream = zlib.decompressobj()
    content = stream.decompress(base64.b64decode(text, validate=True), _LARGEST_ARRAY)
    if not stream.eof:
        raise ValueError("an array is cut short, or too large")
    return np.frombuffer(content, kind).astype(kind[1:])


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return (int(value) if value.is_integer() and abs(value) < 2**53 else value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
