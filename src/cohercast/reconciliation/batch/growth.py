"""How errors grow with the horizon, where only one-step residuals or the base model's own intervals are at hand."""

import numpy as np
from numpy.typing import NDArray

from cohercast._checks import Floats, Integers
from cohercast.reconciliation.absent import Flags
from cohercast.reconciliation.batch.rules import Method, blocks

_LEAST_LAGS = 24  # to reach a year of months or a day of hours, where a season cancels
_RECENT_ROWS = 1024
_NOISE = 2  # times its sampling variance is taken off each squared response
_PRIOR_ERRORS = 8  # independent errors that a variance from the residuals counts for


def factors(
    history: Floats, residuals: Floats, horizons: Integers, stated: Floats | None, center: bool
) -> tuple[Floats, Flags]:
    """What multiplies one-step variances, (forecasts, nodes), and where the base model's `stated` variance gave it."""
    one_step = _mean((residuals - _mean(residuals) if center else residuals) ** 2)
    ratio = np.zeros((len(horizons), len(one_step))) if stated is None else _ratio(stated, one_step)
    by_model = ratio > 0
    if not (by_model | (one_step == 0)).all():
        ratio = np.where(by_model, ratio, growth(history, residuals, horizons))
    if not one_step.all():  # a node without residuals of its own grows as the others do together
        pooled = (
            np.average(ratio[:, one_step > 0], 1, one_step[one_step > 0]) if one_step.any() else np.ones(len(ratio))
        )
        ratio[:, one_step == 0] = pooled[:, None]
    return ratio, by_model


def growth(history: Floats, residuals: Floats, horizons: Integers) -> Floats:
    """(horizons, nodes): the errors' mean square at these horizons over that at the first."""
    reach = int(horizons.max())
    recent = slice(-max(_RECENT_ROWS, 8 * reach), None)
    history, residuals = history[recent], residuals[recent]
    lags = min(max(2 * reach, _LEAST_LAGS), len(history) // 2)
    if reach == 1 or lags < 2:  # with nothing to go by, a random walk
        return np.outer(horizons, np.ones(history.shape[1]))
    curve = np.empty((lags, history.shape[1]))
    for nodes in blocks(history.shape[1], 16 * len(history)):
        curve[:, nodes] = _growth_curve(history[:, nodes], residuals[:, nodes], lags)
    within = np.minimum(horizons, lags)
    beyond = (horizons - within) / (lags - 1)  # along the curve's mean slope
    return np.asarray(curve[within - 1] + np.outer(beyond, curve[-1] - 1))


def _growth_curve(history: Floats, residuals: Floats, lags: int) -> Floats:
    """The larger of two estimates, each of which misses a kind of growth; docs/mathematics.md has the formulas."""
    lag = np.arange(1, lags + 1)[:, None]
    drift = _mean(np.diff(history, axis=0))
    values = history - drift * np.arange(len(history))[:, None]
    values -= _mean(values)
    bias, power = _mean(residuals), _mean(residuals**2)
    noise = np.maximum(power - bias**2, 0)

    # Sums over t of a[t] b[t + j], for every j at once, as products of transforms. Gaps count as 0.
    size = 1 << (len(history) + lags).bit_length()
    before = np.roll(values, 1, axis=0)
    before[0] = np.nan
    shocks = residuals - bias + 0 * before
    seen, y, y2, shocked, e, e_before = (
        np.fft.rfft(np.where(np.isnan(a), 0, a), size, axis=0)
        for a in (1 + 0 * values, values, values**2, 1 + 0 * shocks, shocks, shocks * before)
    )
    pairs, squares, met, products = (
        np.fft.irfft(spectrum, size, axis=0)[: lags + 1]
        for spectrum in (
            seen.conj() * seen,
            2 * (y2.conj() * seen - y.conj() * y).real,
            shocked.conj() * seen,
            e.conj() * y - e_before.conj() * seen,
        )
    )
    pairs, met = pairs[1:].round(), met[:-1].round()
    changes = _ratio(squares[1:], pairs)

    # How much of a shock is left j steps on. An error further ahead is the sum of what is left of those since.
    response = _ratio(products[:-1], met * noise)
    uncertainty = _ratio(np.maximum(_ratio(changes, noise) - response**2, 0), met)
    response = np.sign(response) * np.sqrt(np.maximum(response**2 - _NOISE * uncertainty, 0))
    response[0] = 1
    from_shocks = _ratio(noise * np.cumsum(response**2, axis=0) + (bias * np.cumsum(response, axis=0)) ** 2, power)

    # The smallest mean squared change over this lag or a longer one, so that a season does not count.
    least = np.minimum.accumulate(np.where(pairs > 0, changes + (drift * lag) ** 2, np.inf)[::-1])[::-1]
    least = _ratio(least, power)
    from_changes = np.minimum(least - np.clip(least[0] - 1, 0, 1), lag)
    return np.asarray(np.maximum(np.maximum(from_shocks, from_changes), 1))


def with_earlier_errors(
    variance: Floats, errors: Floats, horizons: Integers, issued: NDArray[np.int64], due: NDArray[np.int64]
) -> Floats:
    """Each row's variance, moved toward the mean square of its horizon's errors that were known when it was issued.

    `variance` and `errors` are (rows, nodes), in the order of issue.
    """
    result, order = np.empty(variance.shape), np.argsort(horizons, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(horizons[order])) + 1):
        known = np.searchsorted(due[rows], issued[rows], side="right")
        squares = np.vstack([np.full(errors.shape[1], np.nan), errors[rows] ** 2])
        sums, counts = np.nancumsum(squares, axis=0)[known], np.cumsum(~np.isnan(squares), axis=0)[known]
        # Forecasts that are pending together share their errors, and so count as one.
        weight = _PRIOR_ERRORS * np.maximum(np.arange(len(rows)) + 1 - known, 1)[:, None]
        result[rows] = (weight * variance[rows] + sums) / (weight + counts)
    return result


def from_base_variance(method: Method, mean: Floats, base: Floats, variance: Floats) -> Floats:
    """Variances without any residuals: a base forecast's own, plus the square of how far reconciling moved it.

    An aggregate that the method only adds up is also held between independent leaves and leaves that move together.
    """
    hierarchy, own = method.hierarchy, variance + (mean - base) ** 2
    leaves, summing = own[:, hierarchy.leaf_positions], hierarchy.summing_matrix
    least, most = leaves @ summing.power(2).T, (np.sqrt(leaves) @ abs(summing).T) ** 2
    bounded = np.fmin(np.fmax(np.where(np.isnan(own), np.sqrt(least * most), own), least), most)
    return np.where(method.unread | np.isnan(base), bounded, own)


def _mean(values: Floats) -> Floats:
    """Of each column's known values; 0 if it has none."""
    known = ~np.isnan(values)
    return _ratio(values.sum(axis=0, where=known), known.sum(axis=0))


def _ratio(above: NDArray[np.floating], below: NDArray[np.floating]) -> Floats:
    return np.asarray(np.divide(above, below, out=np.zeros(above.shape), where=below > 0), float)
