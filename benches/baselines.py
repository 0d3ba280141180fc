"""Both methods in plain NumPy: what the kernels are timed against, and tested against."""

import numpy as np
import scipy.fft
import scipy.linalg
import scipy.signal
from numpy.lib.stride_tricks import sliding_window_view


def published_recursion(agg, base, leaves, delay, forgetting, q):
    """Every quantity that the paper forms, at every tick. `leaves[t]` is the outcome of `base[t - delay]`."""
    k, m = agg.shape
    summing, prior = np.vstack([agg, np.eye(m)]), q * np.eye(k)
    incoherence = base[:, :k] - base[:, k:] @ agg.T
    gram, noise, cross, covariance = np.zeros((k, k)), np.zeros((k, k)), np.zeros((k, m)), np.zeros((m, m))
    mean, variance = np.empty(base.shape), np.empty(base.shape)
    for t, x in enumerate(incoherence):
        if t >= delay:
            past = incoherence[t - delay][:, None]
            square, residual = past * past.T, leaves[t] - mean[t - delay, k:]
            gram, noise = forgetting * gram + square, forgetting**2 * noise + square
            cross = forgetting * cross + past * (leaves[t] - base[t - delay, k:])
            covariance = forgetting * covariance + (1 - forgetting) * residual[:, None] * residual
        system = gram + prior
        theta = np.linalg.solve(system, cross)
        psi = np.linalg.solve(system, np.linalg.solve(system, noise).T)
        mean[t] = summing @ (base[t, k:] + x @ theta)
        variance[t] = (summing @ covariance @ summing.T).diagonal() * (1 + x @ psi @ x)
    return mean, variance


def lean_recursion(agg, base, leaves, delay, forgetting, q):
    """The same numbers from one vector solve a tick, in the subset of NumPy that numba compiles."""
    k, m = agg.shape
    summing, prior = np.vstack((agg, np.eye(m))), q * np.eye(k)
    bottom = np.ascontiguousarray(base[:, k:])
    incoherence, outcomes = base[:, :k] - bottom @ agg.T, leaves @ summing.T
    gram, noise, cross, spread = np.zeros((k, k)), np.zeros((k, k)), np.zeros((k, m)), np.zeros(k + m)
    mean, variance = np.empty(base.shape), np.empty(base.shape)
    for t in range(len(base)):
        if t >= delay:
            past = incoherence[t - delay]
            square = np.outer(past, past)
            gram, noise = forgetting * gram + square, forgetting**2 * noise + square
            cross = forgetting * cross + np.outer(past, leaves[t] - bottom[t - delay])
            spread = forgetting * spread + (1 - forgetting) * (outcomes[t] - mean[t - delay]) ** 2
        z = np.linalg.solve(gram + prior, incoherence[t])
        mean[t] = summing @ (bottom[t] + z @ cross)
        variance[t] = spread * (1 + z @ noise @ z)
    return mean, variance


def looped_recursion(agg, base, leaves, delay, forgetting, q):
    """The same numbers from plain loops that allocate nothing in a tick. For numba, with fastmath."""
    k, m = agg.shape
    gram, noise, cross, spread = np.zeros((k, k)), np.zeros((k, k)), np.zeros((k, m)), np.zeros(k + m)
    root, scale, z, row = np.zeros((k, k)), np.zeros(k), np.zeros(k), np.zeros(m)
    x, mean, variance = np.empty((len(base), k)), np.empty(base.shape), np.empty(base.shape)
    for t in range(len(base)):
        if t >= delay:
            s = t - delay
            for j in range(m):
                row[j] = leaves[t, j] - base[s, k + j]
                spread[k + j] += (1 - forgetting) * ((leaves[t, j] - mean[s, k + j]) ** 2 - spread[k + j])
            for i in range(k):
                past, residual = x[s, i], -mean[s, i]
                for j in range(m):
                    cross[i, j] = forgetting * cross[i, j] + past * row[j]
                    residual += agg[i, j] * leaves[t, j]
                for j in range(k):
                    gram[i, j] = forgetting * gram[i, j] + past * x[s, j]
                    noise[i, j] = forgetting**2 * noise[i, j] + past * x[s, j]
                spread[i] += (1 - forgetting) * (residual**2 - spread[i])
        for i in range(k):  # a row of the Cholesky factor, and then of the forward solve
            gap, pivot = base[t, i], gram[i, i] + q
            for j in range(m):
                gap -= agg[i, j] * base[t, k + j]
            x[t, i] = gap
            for j in range(i):
                entry = gram[i, j]
                for n in range(j):
                    entry -= root[i, n] * root[j, n]
                root[i, j] = entry = entry * scale[j]
                pivot, gap = pivot - entry * entry, gap - entry * z[j]
            scale[i] = 1 / np.sqrt(pivot)
            z[i] = gap * scale[i]
        for j in range(m):
            row[j] = base[t, k + j]
        for i in range(k - 1, -1, -1):
            z[i] = weight = z[i] * scale[i]
            for j in range(i):
                z[j] -= root[i, j] * weight
            for j in range(m):
                row[j] += weight * cross[i, j]
        inflation = 1.0
        for i in range(k):
            total = 0.0
            for j in range(m):
                total += agg[i, j] * row[j]
            mean[t, i] = total
            for j in range(k):
                inflation += z[i] * noise[i, j] * z[j]
        for j in range(m):
            mean[t, k + j] = row[j]
        for j in range(k + m):
            variance[t, j] = spread[j] * inflation
    return mean, variance


def default_segment(length):
    return max(length // 4, min(32, length // 3))


def hann(segment):
    return np.sin(np.pi * np.arange(segment) / segment) ** 2


def score_batch(history, actual, forecast, spectra, xp=np):
    """SCP and LUR in NumPy, JAX or torch, given `spectra`: centred windows to (instances, segments, bins)."""
    centres = [values.mean(-1)[:, None] for values in (history, actual)]
    centred = actual - centres[1]
    future = spectra(centred).conj()

    def coherent_power(values):
        own = spectra(values)
        cross = (own * future).sum(1)
        return ((cross.real**2 + cross.imag**2) / (own.real**2 + own.imag**2).sum(1)).sum(1)

    predictable, variance = coherent_power(history - centres[0]), (centred * centred).mean(-1)
    share = predictable / (future.real**2 + future.imag**2).sum((1, 2))
    bound = (centres[1] - centres[0])[:, 0] ** 2 + variance * (1 - share)
    scores = {"coherent_share": share, "mse_bound": bound, "scp": xp.clip(1 - bound / variance, 0, None)}
    if forecast is not None:
        scores["lur"] = coherent_power(forecast - forecast.mean(-1)[:, None]) / predictable
        scores["mse"] = ((actual - forecast) ** 2).mean(-1)
    return scores


def chunked_score(history, actual, forecast=None, segment=None, hop=None, taper=None):
    """`score_batch` in NumPy on (instances, length) arrays, in chunks that stay in cache."""
    segment = segment or default_segment(actual.shape[1])
    taper = (hann(segment) if taper is None else taper).astype(actual.dtype)

    def spectra(values):
        return scipy.fft.rfft(sliding_window_view(values, segment, axis=1)[:, :: hop or segment // 2] * taper)

    size = max(1, 24 * 1024 // actual.shape[1])
    parts = [slice(first, first + size) for first in range(0, len(actual), size)]
    scores = [score_batch(history[at], actual[at], None if forecast is None else forecast[at], spectra) for at in parts]
    return {name: np.concatenate([part[name] for part in scores]) for name in scores[0]}


def reference_error(history, actual, season):
    """For one instance, by Yule and Walker's equations."""
    order = min(max(len(history) // 4, 1), 192)

    def continued(series, shrinkage):
        if not len(series) or np.ptp(series) == 0:
            return np.full(len(actual), series.sum() / max(len(series), 1))
        deviations = series - series.mean()
        by_lag = scipy.fft.irfft(np.abs(scipy.fft.rfft(deviations, 2 * len(series))) ** 2)[: order + 1]
        column = by_lag[:-1] * np.r_[1 + shrinkage, np.ones(order - 1)]
        denominator = np.r_[1, -scipy.linalg.solve_toeplitz(column, by_lag[1:])]
        start = scipy.signal.lfiltic([1], denominator, deviations[::-1][:order])
        return series.mean() + scipy.signal.lfilter([1], denominator, np.zeros(len(actual)), zi=start)[0]

    walked = history[-1] + continued(np.diff(history), 0.5 * order / len(history)).cumsum()
    forecasts = np.array([continued(history, 0.02), walked, np.resize(history[-season:], len(actual))])
    return np.cbrt(((forecasts - actual) ** 2).mean(axis=1)).prod()
