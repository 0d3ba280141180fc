"""The values of each instance that a summary averages. NaN means that it does not apply."""

from collections.abc import Iterator

import numpy as np

from cohercast._checks import Floats
from cohercast.predictability.results import ModelScores, Scores

CORRELATIONS = ("scp_nmse", "bound_mse", "variance_mse")


def key(model: int, name: str, band: int | None = None) -> str:
    return f"{model}:{name}" if band is None else f"{model}:{name}:{band}"


def timed(scores: Scores, differenced: Floats) -> dict[str, Floats]:
    """Those that get confidence intervals, and so are kept by stretch of time."""
    values = {
        name: getattr(scores, name) for name in ("scp", "coherent_share", "adjusted_share", "mse_bound", "variance")
    }
    values["differenced_share"] = differenced
    for i, model in enumerate(scores.models.values()):
        values |= {key(i, "mse"): model.mse, key(i, "nmse"): model.nmse, key(i, "lur"): model.lur}
        values[key(i, "used")] = model.used_share * scores.variance
        values[key(i, "predictable")] = scores.coherent_share * scores.variance + 0 * model.mse
        for band in range(scores.grid.band_count):
            values[key(i, "error", band)] = model.band_error[:, band]
    return values


def untimed(scores: Scores) -> dict[str, Floats]:
    values = {"instances": np.ones(scores.scp.shape), "flat_history": (scores.coherent_share == 0).astype(float)}
    for band in range(scores.grid.band_count):
        values[f"energy:{band}"] = scores.band_energy[:, band]
        values[f"predictable:{band}"] = scores.band_predictable[:, band]
    for i, model in enumerate(scores.models.values()):
        values |= dict(_of_model(i, model, scores))
    return values


def _of_model(i: int, model: ModelScores, scores: Scores) -> Iterator[tuple[str, Floats]]:
    present = 0 * model.mse
    yield key(i, "flat"), (model.used_share == 0).astype(float)
    yield key(i, "under_bound"), (model.mse < scores.mse_bound) + present
    yield key(i, "removed_share"), model.removed_share
    yield key(i, "bias_error"), model.bias**2
    yield key(i, "gain_phase_error"), model.gain_phase_error
    yield key(i, "incoherent_error"), model.incoherent_error
    if scores.grid.band_count:
        lur, used, predictable = model.band_lur, model.band_used, scores.band_predictable
        for band in range(scores.grid.band_count):
            yield key(i, "lur", band), lur[:, band]
            yield key(i, "used", band), used[:, band] * scores.variance
            yield key(i, "predictable", band), predictable[:, band] * scores.variance + present
    pairs = ((scores.scp, model.nmse), (scores.mse_bound, model.mse), (scores.variance, model.mse))
    for name, (x, y) in zip(CORRELATIONS, pairs, strict=True):
        x = x + present
        with np.errstate(over="ignore"):
            moments = {"x": x, "y": y, "xx": x * x, "yy": y * y, "xy": x * y}
        for part, values in moments.items():
            yield key(i, f"{name}_{part}"), values
