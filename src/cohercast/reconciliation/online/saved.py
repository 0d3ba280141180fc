"""The saved form of a reconciler. docs/formats.md specifies it. Arrays pass one at a time, to save memory."""

import hashlib
import io
import json
import struct
from collections.abc import Callable, Iterator
from dataclasses import fields
from math import isfinite, prod
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from cohercast._checks import Floats, whole_number
from cohercast.hierarchy import Hierarchy
from cohercast.hierarchy.structure import Structure, labels_from
from cohercast.reconciliation.online import migration
from cohercast.reconciliation.online.model import Model
from cohercast.reconciliation.online.settings import Prior, checked_settings
from cohercast.reconciliation.online.state import State, shapes

VERSION = 2
_MAGIC = b"cohercast state\n"
_PREAMBLE = struct.Struct("<16sQQ")  # magic, version, bytes of header
_DIGEST = hashlib.sha256().digest_size
_CHUNK = 2**20
_SELF_TUNING = ("forgetting", "strength")  # stored as null when left to the reconciler; `constants` has the candidates


def write(state: State, notes: dict[str, Any], file: IO[bytes]) -> None:
    digest = hashlib.sha256()
    with state.engine:
        for part in _parts(state, notes):
            digest.update(part)
            file.write(part)
    file.write(digest.digest())


def _parts(state: State, notes: dict[str, Any]) -> Iterator[Any]:
    model = state.model
    hierarchy, prior, matrix = model.hierarchy, model.settings.prior, model.hierarchy.aggregation_matrix
    arrays = {"starts": matrix.indptr, "columns": matrix.indices, "values": matrix.data, "order": hierarchy.positions}
    settings = {field.name: getattr(model.settings, field.name) for field in fields(model.settings)}
    settings |= {name: None for name in _SELF_TUNING if settings[name] == "auto"}
    if isinstance(prior, Prior):
        settings["prior"] = "given"
        arrays |= {"prior/precision": prior.precision, "prior/mean": prior.mean}
    header = json.dumps(
        {
            "hierarchy": {"nodes": hierarchy.nodes, "levels": hierarchy.level_labels, "period": hierarchy.period},
            "settings": settings,
            "constants": model.constants,
            "regressors": model.regressors,
            "base_quantiles": model.takes_stated,
            "position": state.engine.position,
            "notes": notes,
            "arrays": {name: np.shape(values) for name, values in arrays.items()}
            | {str(key): shape for key, shape in shapes(model).items()},
        }
    ).encode()
    yield _PREAMBLE.pack(_MAGIC, VERSION, len(header)) + header
    for values in arrays.values():
        yield np.ravel(values).astype("<f8", copy=False).data
    for key in state:
        yield np.ravel(state[key]).astype("<f8", copy=False).data


def read(file: IO[bytes], source: str) -> tuple[State, dict[str, Any]]:
    size = file.seek(0, io.SEEK_END) - _DIGEST
    file.seek(0)
    preamble = file.read(_PREAMBLE.size)
    if preamble[: len(_MAGIC)] != _MAGIC[: len(preamble)]:
        raise ValueError(f"{source} is not a saved cohercast reconciler")
    if size < _PREAMBLE.size:
        raise ValueError(f"{source} is truncated: it has only {size + _DIGEST} bytes")
    _, version, header_size = _PREAMBLE.unpack(preamble)
    if version > VERSION:
        raise ValueError(
            f"{source} has format version {version}, newer than this release's {VERSION}; upgrade cohercast"
        )
    digest = hashlib.sha256(preamble)
    for start in range(_PREAMBLE.size, size, _CHUNK):
        digest.update(file.read(min(_CHUNK, size - start)))
    if digest.digest() != file.read():
        raise ValueError(f"{source} is truncated or altered: its checksum does not match")
    file.seek(_PREAMBLE.size)
    try:
        header = json.loads(file.read(min(header_size, size)))
        listed = {name: tuple(shape) for name, shape in header["arrays"].items()}
        return _build(version, header, listed, _array_reader(file, listed, size)), dict(header["notes"])
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{source} is not a valid saved reconciler: {error}") from None


def _array_reader(file: IO[bytes], listed: dict[str, tuple[int, ...]], end: int) -> Callable[[str], Floats]:
    places, first = {}, file.tell()
    place = first
    for name, shape in listed.items():
        places[name] = slice(place, place := place + 8 * prod(whole_number("a length", n, least=0) for n in shape))
    if place != end:
        raise ValueError(f"it lists {place - first:,} bytes of arrays but holds {end - first:,}")

    def array(name: str) -> Floats:
        file.seek(places[name].start)
        return np.frombuffer(file.read(places[name].stop - places[name].start), "<f8").reshape(listed[name])

    return array


def _build(
    version: int, header: dict[str, Any], listed: dict[str, tuple[int, ...]], array: Callable[[str], Floats]
) -> State:
    hierarchy, given = _hierarchy(header["hierarchy"], array), dict(header["settings"])
    given |= {name: "auto" for name in _SELF_TUNING if given[name] is None}
    if given["prior"] == "given":
        given["prior"] = Prior(array("prior/precision"), array("prior/mean"))
    settings, regressors = checked_settings(hierarchy, **given), whole_number("regressors", header["regressors"], 0)
    clock, issued, started = header["position"]
    position = (whole_number("ticks", clock, 0, 2**62), bool(issued), bool(started))
    for name in listed:
        if name.endswith("/learned"):
            _whole(name, array(name), 2**53)
    if regressors > sum(map(prod, listed.values())):
        raise ValueError("its arrays do not match its settings")
    if version == 1:
        return migration.from_version_1(Model(hierarchy, settings, regressors), position, listed, array)
    arguments = (hierarchy, settings, regressors, bool(header["base_quantiles"]))
    _require_alike(header["constants"], json.loads(json.dumps(Model(*arguments).constants)))
    model = Model(*arguments, header["constants"])
    # The file holds every array in full, so once these agree it cannot claim more memory than its own size implies.
    if any(listed.get(str(key)) != shape for key, shape in shapes(model).items()):
        raise ValueError("its arrays do not match its settings")
    state = State(model, position)
    for key in state:
        state[key] = array(str(key))
    return state


def _require_alike(given: Any, expected: Any) -> None:
    """The same names and lengths, all the way down to finite numbers."""
    if isinstance(expected, dict | list):
        if type(given) is not type(expected) or len(given) != len(expected):
            raise ValueError("its constants do not match its settings")
        for name in expected if isinstance(expected, dict) else range(len(expected)):
            _require_alike(given[name], expected[name])
    elif not isfinite(given):
        raise ValueError(f"it has the constant {given}")


def _hierarchy(described: dict[str, Any], array: Callable[[str], Floats]) -> Hierarchy:
    nodes, values = described["nodes"], array("values").astype(float)
    starts = _whole("starts", array("starts"), len(values))
    columns, order = (_whole(name, array(name), len(nodes)) for name in ("columns", "order"))
    k = len(starts) - 1
    matrix = csr_array((values, columns, starts), shape=(k, len(nodes) - k))
    matrix.check_format(full_check=True)
    period, identity = whole_number("period", described["period"]), np.arange(len(nodes))
    if 0 in matrix.shape or matrix.shape[1] % period or not np.isfinite(values).all():
        raise ValueError("its hierarchy is malformed")
    if not np.array_equal(np.sort(order), identity):
        raise ValueError("its order of nodes is not a permutation")
    labels = labels_from(list(described["levels"]), nodes)
    return Hierarchy(Structure(matrix, nodes, labels, period, None if np.array_equal(order, identity) else order))


def _whole(name: str, values: NDArray[Any], most: int) -> NDArray[np.intp]:
    if not ((values >= 0) & (values <= most)).all():
        raise ValueError(f"its {name} lie outside 0 to {most}")
    return values.astype(np.intp)
