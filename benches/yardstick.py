"""What a forecaster would run instead of the default, and the measures that both are held to."""

import numpy as np

import cohercast as cc

PROBABILITIES = np.array([0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975])
LEVELS = (0.8, 0.9, 0.95)


def refits(stream, errors):
    """(ticks, a horizon's index, its complete errors by then): at every tick early on, and later every 24."""
    for h, delay in enumerate(stream.delays):
        t = 0
        while t < len(errors):
            known, ticks = errors[: max(t - delay + 1, 0), h], slice(t, t := t + min(1 + t // 50, 24))
            yield ticks, h, known[~np.isnan(known).any(axis=1)]


def batch_means(stream):
    """By method. Those that need residuals are refitted on all past errors, once there are three rows."""
    issued, base = 0 * stream.base, np.nan_to_num(stream.base)
    means = {name: cc.reconcile(base, stream.hierarchy, name).mean for name in ("bottom_up", "ols", "wls_struct")}
    for name in ("wls_var", "mint_shrink"):
        means[name] = means["wls_struct"].copy()
        for ticks, h, errors in refits(stream, stream.outcome - stream.base):
            if len(errors) >= 3:
                means[name][ticks, h] = cc.reconcile(base[ticks, h], stream.hierarchy, name, errors).mean
    return {name: mean + issued for name, mean in ({"none": base} | means).items()}


def conformal(stream, mean):
    """(probabilities, ticks, horizons, nodes): each node's own past errors' quantiles, about `mean`."""
    quantiles = np.full((len(PROBABILITIES), *mean.shape), np.nan)
    for ticks, h, errors in refits(stream, stream.outcome - mean):
        if len(errors):
            quantiles[:, ticks, h] = mean[ticks, h] + np.quantile(errors, PROBABILITIES, 0, method="weibull")[:, None]
    return quantiles


def by_level(stream, loss, other):
    """The ratio of two summed losses, wherever the second exists."""
    level, scored = stream.hierarchy.level_index, ~np.isnan(other)
    return np.divide(*(np.bincount(level, np.where(scored, each, 0).sum(axis=(0, 1))) for each in (loss, other)))


def gain(stream, mean):
    """The percent fall in RMSE from the first tick, averaged over the levels."""
    squares = ((stream.outcome - each) ** 2 for each in (mean, stream.base))
    return 100 * (1 - np.sqrt(by_level(stream, *squares))).mean()


def pinball_ratio(stream, quantiles, other, probabilities=PROBABILITIES):
    p = np.reshape(probabilities, (-1, 1, 1, 1))
    misses = (stream.outcome - each for each in (quantiles, other))
    return by_level(stream, *(np.maximum(p * miss, (p - 1) * miss).mean(axis=0) for miss in misses)).mean()


def coverage(stream, forecast):
    """In percent, for each of LEVELS: over all nodes, and for each level of the hierarchy."""
    overall, each_level = [], []
    for lower, upper in map(forecast.interval, LEVELS):
        scored = 1 + 0 * (lower + stream.outcome)
        inside = 100 * ((lower <= stream.outcome) & (stream.outcome <= upper)) * scored
        overall.append(np.nanmean(inside))
        each_level.append(by_level(stream, inside, scored))
    return np.array(overall), np.array(each_level)
