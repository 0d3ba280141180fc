"""The values of each instance that a summary sums. A pair is read as a ratio of sums. NaN does not count."""

from collections.abc import Iterator, Mapping

import numpy as np

from cohercast._checks import Floats, Integers
from cohercast.evaluation.instances import Instances
from cohercast.evaluation.metrics import point_metrics
from cohercast.evaluation.tally import Pair
from cohercast.predictability.results import ModelScores, Scores

OVERALL = ("scp", "coherent_share", "adjusted_share", "differenced_share", "mse_bound", "variance")
ALSO_BY_SCP = ("mse", "nmse", "lur", "pooled_lur", "relative_mse")
LOSSES = {"mse": 2, "mae": 1, "pinball": 1}  # that the gate tests, with the power of the data's unit in each
LARGEST_RATIO = 100.0  # that one instance may bring to a mean of ratios
_WILDEST = 10.0  # reference error over an instance's scale

type Columns = dict[str, Floats | Pair]


def key(model: int, *names: object) -> str:
    return ":".join(map(str, (model, *names)))


def keyed(model: int, columns: Mapping[str, Floats | Pair]) -> Columns:
    return {key(model, name): values for name, values in columns.items()}


def data_means(instances: Instances) -> Columns:
    """What is kept by stretch of time, and so gets intervals."""
    scores, errors = instances.scores, instances.errors
    columns: Columns = {name: getattr(scores, name) for name in OVERALL if name != "differenced_share"}
    columns |= {"differenced_share": instances.differenced, "scored": 0 * scores.variance + 1}
    if errors is not None:
        columns |= {"reference_error": errors.reference, "size": errors.size, "scored": 0 * errors.size + 1}
    return columns


def model_means(instances: Instances, i: int, name: str) -> Columns:
    scores, errors = instances.scores, instances.errors
    model = scores.models[name]
    columns: Columns = {
        "mse": model.mse,
        "windowed_mse": model.mse,  # of the instances without gaps, which the bands and the level add up to
        "nmse": (model.mse, scores.variance),
        "lur": np.minimum(model.lur, LARGEST_RATIO),
        "pooled_lur": (model.used_share * scores.variance, scores.coherent_share * scores.variance),
    }
    columns |= dict(_spectral_parts(scores, model))
    if errors is not None:
        columns |= point_metrics(errors, i)
        columns |= {"nmse": (errors.squared[i, 0], errors.variance)}
        columns |= {"relative_mse": log_ratio(errors.squared[i, 0], errors.reference)}
    if name in instances.quantiles:
        columns |= instances.quantiles[name].metrics()
    return columns


def log_ratio(tops: Floats, bottoms: Floats) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        ratios = np.where(tops == bottoms, 1.0, tops / bottoms)
    return np.asarray(np.log(np.clip(ratios, 1 / LARGEST_RATIO, LARGEST_RATIO)))


def data_totals(scores: Scores) -> Columns:
    """What is kept only by stratum of SCP."""
    columns: Columns = {
        "with_gaps": 1.0 * np.isnan(scores.variance),
        "flat_futures": 1.0 * (scores.variance == 0) * bool(scores.grid.segments),
        "flat_histories": 1.0 * (scores.coherent_share == 0),
    }
    for band in range(scores.grid.band_count):
        columns[f"energy:{band}"] = scores.band_energy[:, band]
        columns[f"predictable:{band}"] = scores.band_predictable[:, band]
    return columns


def model_totals(scores: Scores, model: ModelScores) -> Columns:
    columns: Columns = {
        "flat": 1.0 * (model.used_share == 0),
        "under_bound": (model.mse < scores.mse_bound) + 0 * (model.mse + scores.mse_bound),
        "removed_share": (model.removed_share * scores.variance, scores.variance),
        "bias_error": model.bias**2 + 0 * model.gain_phase_error,
        "gain_phase_error": model.gain_phase_error,
        "incoherent_error": model.incoherent_error,
    }
    if scores.grid.band_count:
        lur, used, predictable = model.band_lur, model.band_used, scores.band_predictable
        for band in range(scores.grid.band_count):
            columns[f"lur:{band}"] = np.minimum(lur[:, band], LARGEST_RATIO)
            columns[f"pooled_lur:{band}"] = used[:, band] * scores.variance, predictable[:, band] * scores.variance
    return columns


def loss_parts(instances: Instances, i: int, name: str, stratum: Integers, strata: int) -> dict[str, dict[str, Floats]]:
    """For each of `LOSSES` that this model has, its values in each part of the data that the gate judges."""
    model, errors = instances.scores.models[name], instances.errors
    by_octave = {"mse": model.mse[None]} if errors is None else {"mse": errors.squared[i], "mae": errors.absolute[i]}
    if name in instances.quantiles:
        by_octave["pinball"] = instances.quantiles[name].pinball
    losses = {}
    for loss, (whole, *octaves) in by_octave.items():
        parts = {f"stratum:{s}": np.where(stratum == s, whole, np.nan) for s in range(strata)}
        losses[loss] = {"all": whole, **parts} | {f"octave:{o}": values + 0 * whole for o, values in enumerate(octaves)}
    losses["mse"] |= dict(_spectral_parts(instances.scores, model))
    return losses


def _spectral_parts(scores: Scores, model: ModelScores) -> Iterator[tuple[str, Floats]]:
    if scores.grid.band_count:
        yield from ((f"band:{band}", model.band_error[:, band]) for band in range(scores.grid.band_count))
        yield "level", model.bias**2 + 0 * model.gain_phase_error


def squared_scale(instances: Instances) -> Floats:
    """What squared errors are divided by to lose their unit. No model has a part in it.

    It is RMSSE's, which depends on the history alone, unless that is nearly flat or missing.
    """
    scores, errors = instances.scores, instances.errors
    if errors is None:
        choices = [scores.variance + np.nan_to_num(scores.mse_bound)]
    else:
        choices = [np.fmax(errors.squared_scale, errors.reference / _WILDEST), errors.variance, errors.size**2]
    return np.asarray(np.select([choice > 0 for choice in choices], choices, 1.0))
