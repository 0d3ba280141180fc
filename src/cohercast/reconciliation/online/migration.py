"""Saved state of format version 1, converted to today's named arrays. docs/formats.md says what is kept."""

from collections.abc import Callable, Mapping

import numpy as np

from cohercast._checks import Floats
from cohercast.reconciliation.online.carrying import sum_window
from cohercast.reconciliation.online.model import Model
from cohercast.reconciliation.online.state import Key, State, shapes

# Version 1 kept its scalars by position.
_COUNTERS = {
    "mint/data_weight": 0,
    "mint/rows": 1,
    "mint/squared_rows": 2,
    "errors/rows_seen": 3,
    "queue/pending": 5,
    "queue/skipped_observation": 6,
    "queue/gappy_issues": 11,
    "queue/issues": 12,
    "queue/last_outcome_complete": 13,
}
_RENAMED = {
    "queue/missed": "state/missed",
    "queue/recent": "state/window",
    "errors/mse": "state/base_mse",
    "errors/rows": "state/base_mse_weight",
    "mint/moments": "state/moments",
    "mint/squared_moments": "state/squared_moments",
    "correlation/products": "state/correlation",
    "calibrator/usual": "state/deviation",
    "calibrator/variance": "state/variance",
    "calibrator/rows": "state/variance_weight",
} | {f"window/{name}": f"rows/{name}" for name in ("inputs", "errors", "weights", "noise", "learned")}


def from_version_1(
    model: Model,
    position: tuple[int, bool, bool],
    listed: Mapping[str, tuple[int, ...]],
    array: Callable[[str], Floats],
) -> State:
    wanted = shapes(model)
    for h, delay in enumerate(model.delays):  # which bounds the memory by the file's own size
        sizes: dict[str, tuple[int, ...]] = {"queue/base": (delay, model.k + model.m)}
        if model.settings.window is None:
            sizes["state/cross"] = (len(model.candidates.forgetting), model.p, model.m + model.p)
        else:
            sizes["rows/errors"] = (model.settings.window, model.m)
        if any(listed.get(f"{h}/{name}") != (model.members, *shape) for name, shape in sizes.items()):
            raise ValueError("its arrays do not match its settings")
    state = State(model, position)
    for h in range(len(model.delays)):
        old = {name.partition("/")[2]: array(name) for name in listed if name.startswith(f"{h}/")}
        new = {name: old[source] for name, source in _RENAMED.items() if source in old}
        new |= {name: old["state/counters"][:, i] for name, i in _COUNTERS.items()}
        with np.errstate(all="ignore"):  # empty slots and nodes without a past hold anything
            new |= _sums(model, old) | _pending(model, old, position[0])
            new |= _scales(model, old, new)
        for name, values in new.items():
            if Key(h, name) in wanted:
                state[Key(h, name)] = np.reshape(values, wanted[Key(h, name)])
        if model.settings.window is not None and not model.sparse_window:
            sum_window(state, h)
    return state


def _sums(model: Model, old: Mapping[str, Floats]) -> dict[str, Floats]:
    """Version 1 had the shorter memory first, K as a triangle, and L and H side by side."""
    if model.settings.window is not None:
        return {}
    triangle, both, rows = (old[f"state/{name}"][:, ::-1] for name in ("gram", "cross", "rows"))
    gram, (row, column) = np.empty((*rows.shape, model.p, model.p)), np.tril_indices(model.p)
    gram[..., row, column] = gram[..., column, row] = triangle
    parts = {"gram": gram, "cross": both[..., : model.m], "noise": both[..., model.m :], "rows": rows}
    return {f"learner/{name}": values for name, values in parts.items()}


def _pending(model: Model, old: Mapping[str, Floats], clock: int) -> dict[str, Floats]:
    """Version 1 kept tick t in slot t mod delay, with incoherences in place of the aggregates' forecasts."""
    scalars, base, inputs, correction = (
        np.roll(old[f"queue/{name}"], -clock, axis=1) for name in ("scalars", "base", "inputs", "correction")
    )
    status, row_variance, inflation, unusual = np.moveaxis(scalars, -1, 0)
    base[..., : model.k] += _with_sums(model, base[..., model.k :])[..., : model.k]
    count, leverage = model.candidates.count, inflation - row_variance
    row = {"status": status, "row_variance": row_variance, "unusual": unusual, "base": base, "inputs": inputs}
    row |= {"correction": correction, "candidates": np.stack([correction] * count, axis=-2)}
    row |= {"leverage": leverage, "leverages": np.stack([leverage] * count, axis=-1)}
    return {f"row/{name}": values for name, values in row.items()} | {
        "calibrator/issued_size": np.abs(_with_sums(model, base[..., model.k :] + correction)),
        "calibrator/issued_scale": old["state/deviation"][:, None] * np.sqrt(row_variance)[..., None],
    }


def _scales(model: Model, old: Mapping[str, Floats], new: Mapping[str, Floats]) -> dict[str, Floats]:
    """Version 1 knew nothing of forecasts' usual sizes, so those of the pending ones stand in."""
    sizes = np.ma.masked_invalid(np.where(new["row/status"][..., None] > 0, new["calibrator/issued_size"], np.nan))
    deviation, variance, mse = (old[f"state/{name}"] for name in ("deviation", "variance", "base_mse"))
    level = model.hierarchy.level_index[model.hierarchy.positions]
    in_level = np.equal.outer(level, np.arange(level.max() + 1)).astype(float)
    known = deviation > 0
    second_moment = np.where(known, variance / deviation**2, 0) @ in_level / (known @ in_level)
    totals = (mse @ in_level)[:, level] * in_level.shape[1]
    return {
        "errors/size": (sizes**2).mean(axis=1).filled(0),
        "errors/node_weights": np.where(totals > 0, 1 / totals, 0),
        "errors/latest_variances": np.stack([mse] * 3, axis=1),
        "calibrator/size": sizes.mean(axis=1).filled(0),
        "calibrator/recent": np.where(known, deviation * np.sqrt(old["state/recent_variance"] / variance), 0),
        "calibrator/second_moment": np.where(second_moment > 0, second_moment, 2),
        "calibrator/gap_ratio": np.fmax(np.where(known, old["state/gap_trackers"][:, 2] / deviation, 1), 1),
    }


def _with_sums(model: Model, leaves: Floats) -> Floats:
    sums = (model.hierarchy.aggregation_matrix @ leaves.reshape(-1, model.m).T).T
    return np.concatenate([sums.reshape(*leaves.shape[:-1], model.k), leaves], axis=-1)
