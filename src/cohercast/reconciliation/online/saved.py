"""The saved form of a reconciler. docs/formats.md specifies it."""

import hashlib
import json
import struct
from dataclasses import fields
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from cohercast._checks import whole_number
from cohercast.hierarchy import Hierarchy
from cohercast.hierarchy.structure import Structure, labels_from
from cohercast.reconciliation.online.settings import Prior, checked_settings
from cohercast.reconciliation.online.state import State

VERSION = 1
_MAGIC = b"cohercast state\n"
_PREAMBLE = struct.Struct("<16sQQ")  # magic, version, bytes of header
_DIGEST = hashlib.sha256().digest_size


def encode(state: State, notes: dict[str, Any]) -> list[Any]:
    """The file's contents, as a list of buffers."""
    hierarchy, prior = state.hierarchy, state.settings.prior
    with state.engine:
        arrays: dict[str, Any] = state.export()
        position = state.engine.position
    matrix = hierarchy.aggregation_matrix
    arrays |= {"starts": matrix.indptr, "columns": matrix.indices, "values": matrix.data, "order": hierarchy.positions}
    settings = {field.name: getattr(state.settings, field.name) for field in fields(state.settings)}
    if isinstance(prior, Prior):
        settings["prior"] = "given"
        arrays |= {"prior/precision": prior.precision, "prior/mean": prior.mean}
    header = json.dumps(
        {
            "hierarchy": {"nodes": hierarchy.nodes, "levels": hierarchy.level_labels, "period": hierarchy.period},
            "settings": settings,
            "regressors": state.regressors,
            "position": position,
            "notes": notes,
            "arrays": {name: np.shape(values) for name, values in arrays.items()},
        }
    ).encode()
    parts: list[Any] = [_PREAMBLE.pack(_MAGIC, VERSION, len(header)), header]
    parts += [np.ravel(values).astype("<f8", copy=False).data for values in arrays.values()]
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return [*parts, digest.digest()]


def decode(content: bytes, source: str) -> tuple[State, dict[str, Any]]:
    if content[: len(_MAGIC)] != _MAGIC[: len(content)]:
        raise ValueError(f"{source} is not a saved cohercast reconciler")
    if len(content) < _PREAMBLE.size + _DIGEST:
        raise ValueError(f"{source} is truncated: it has only {len(content)} bytes")
    _, version, header_size = _PREAMBLE.unpack_from(content)
    if version > VERSION:
        raise ValueError(
            f"{source} has format version {version}, newer than this release's {VERSION}; upgrade cohercast"
        )
    body = memoryview(content)[:-_DIGEST]
    if hashlib.sha256(body).digest() != content[-_DIGEST:]:
        raise ValueError(f"{source} is truncated or altered: its checksum does not match")
    try:
        header = json.loads(bytes(body[_PREAMBLE.size :][:header_size]))
        return _build(header, _split(header["arrays"], body[_PREAMBLE.size :][header_size:])), dict(header["notes"])
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{source} is not a valid saved reconciler: {error}") from None


def _split(shapes: dict[str, list[int]], data: memoryview) -> dict[str, NDArray[Any]]:
    sizes = [prod(whole_number("a length", length, least=0) for length in shape) for shape in shapes.values()]
    if 8 * sum(sizes) != len(data):
        raise ValueError(f"it lists {8 * sum(sizes):,} bytes of arrays but holds {len(data):,}")
    blocks = np.split(np.frombuffer(data, "<f8"), np.cumsum(sizes)[:-1])
    return {name: block.reshape(shape) for (name, shape), block in zip(shapes.items(), blocks, strict=True)}


def _build(header: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> State:
    hierarchy = _hierarchy(header["hierarchy"], arrays)
    settings = header["settings"]
    if settings["prior"] == "given":
        settings["prior"] = Prior(arrays.pop("prior/precision"), arrays.pop("prior/mean"))
    state = State(
        hierarchy, checked_settings(hierarchy, **settings), whole_number("regressors", header["regressors"], 0)
    )
    # The file holds every array in full, so once these agree it cannot claim more memory than its own size implies.
    if state.shapes() != {name: values.shape for name, values in arrays.items()}:
        raise ValueError("its arrays do not match its settings")
    clock, issued, started = header["position"]
    for name, values in arrays.items():
        if name.endswith("/rows/learned"):
            _whole(name, values, 2**53)
    state.allocate().restore(arrays)
    state.engine.position = (whole_number("ticks", clock, 0, 2**62), bool(issued), bool(started))
    return state


def _hierarchy(described: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> Hierarchy:
    nodes, values = described["nodes"], arrays.pop("values").astype(float)
    starts = _whole("starts", arrays.pop("starts"), len(values))
    columns, order = (_whole(name, arrays.pop(name), len(nodes)) for name in ("columns", "order"))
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
