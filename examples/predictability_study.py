"""The study of Feng, Yuan, Ding and Li, on any benchmark CSV of a time and one column a channel.

python examples/predictability_study.py ETTh1.csv pictures/ --horizon 96 --period 24
"""

import argparse
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import cohercast as cc
from cohercast.io import reading


def windows(values, before, after):
    """(history, future), each (origins, channels, time)."""
    return np.split(sliding_window_view(values, before + after, axis=0), [before], axis=-1)


def ridge(features, train, history):
    """One map for all channels, from features of the centred history to the future."""
    past, future = (part.reshape(-1, part.shape[-1]) for part in train)
    level = past.mean(axis=1, keepdims=True)
    design = features(past - level)
    weights = np.linalg.solve(design.T @ design + 100 * np.eye(design.shape[1]), design.T @ (future - level))
    level = history.mean(axis=-1, keepdims=True)
    return features(history - level) @ weights + level


def forecasters(train, history, period):
    length = history.shape[-1]
    hidden = np.random.default_rng(0).normal(size=(length, 256)) / np.sqrt(length)
    return {
        "seasonal naive": history[..., np.arange(length) % period - period],
        "linear": ridge(lambda x: x, train, history),
        "random ReLU": ridge(lambda x: np.concatenate([x, np.maximum(x @ hidden, 0)], axis=-1), train, history),
    }


def study(values, channels, horizon, period, name, pictures):
    split = len(values) * 6 // 10
    values = (values - np.nanmean(values[:split], axis=0)) / np.nanstd(values[:split], axis=0)
    train = windows(values[:split], horizon, horizon)
    complete = ~np.isnan(train[0].sum(axis=-1) + train[1].sum(axis=-1))
    history, actual = windows(values[split - horizon :], horizon, horizon)
    models = forecasters([part[complete] for part in train], history, min(period, horizon))

    summary = cc.Summary(difficulty="scp", season=period)
    summary.update(history, actual, models, axis=-1, bands=3)
    print(summary)
    for stratum, label in ((None, "overall"), (0, "on the hardest fifth of SCP")):
        estimate, lower, upper = summary.difference("random ReLU", "linear", stratum=stratum)
        print(f"MSE of random ReLU less linear, {label}: {estimate:.4f} ({lower:.4f} to {upper:.4f})")

    scores = cc.score(history, actual, models, axis=-1)
    mse, segment = scores.models["linear"].mse, scores.grid.segment

    def row(setting, other, rows=slice(None)):
        known = ~np.isnan(other.scp + mse[rows])
        with_default, with_mse = (
            np.corrcoef(a[known], b[rows][known])[0, 1] for a, b in ((other.scp, scores.scp), (other.mse_bound, mse))
        )
        means = {"scp": np.nanmean(other.scp), "adjusted": np.nanmean(other.adjusted_share)}
        return {"setting": setting, **means, "R with default scp": with_default, "R of bound and MSE": with_mse}

    settings = [{}, {"segment": segment // 2}, {"segment": horizon // 2}, {"overlap": 0.75}, {"overlap": 0.25}]
    settings += [{"window": "hamming"}, {"window": "boxcar"}]
    rows = [row(str(options or "default"), cc.score(history, actual, axis=-1, **options)) for options in settings]
    for length in (horizon // 2, 3 * horizon // 4, 2 * horizon):
        rows.append(row(f"history of {length}", cc.score(*windows(values[split - length :], length, horizon), axis=-1)))
    print("\nSensitivity", cc.Table.from_rows(rows), sep="\n")

    drift = cc.drift(cc.scan(values, horizon), channels=channels)
    by_channel = drift["scp"].reshape(-1, len(channels))
    low, high = np.nanpercentile(by_channel, [10, 90], axis=0)
    print("\nSCP over time", cc.Table({"channel": channels, "10th percentile": low, "90th": high}), sep="\n")
    cc.report.drift(drift).savefig(pictures / f"{name}-drift.png", dpi=90)
    cc.report.bound(scores.mse_bound, {m: s.mse for m, s in scores.models.items()}).savefig(
        pictures / f"{name}-bound.png", dpi=90
    )


def calibration(length=96, instances=2000):
    """A cycle of period 12 in unit noise, where the best linear predictor is known: least squares on that cycle."""
    rng, rows = np.random.default_rng(0), []
    angle = 2 * np.pi * np.arange(2 * length) / 12
    cycle = np.stack([np.sin(angle), np.cos(angle)])
    for power in (0.0, 0.25, 1.0, 4.0, 16.0, 64.0):
        series = np.sqrt(power) * rng.normal(size=(instances, 2)) @ cycle + rng.normal(size=(instances, 2 * length))
        history, actual = np.hsplit(series, 2)
        best = history @ cycle[:, :length].T * (power / (1 + power * length / 2)) @ cycle[:, length:]
        s = cc.score(history, actual, best)
        rows.append(
            {"signal/noise": power, "scp": s.scp.mean(), "mse_bound": s.mse_bound.mean(), "best MSE": s.mse.mean()}
        )
    return cc.Table.from_rows(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="evenly spaced rows, in order")
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--horizon", type=int, default=96)
    parser.add_argument("--period", type=int, default=24, help="of the seasonal naive forecast")
    arguments = parser.parse_args()
    frame = reading.read(arguments.file, reading.Dialect())
    names = frame.models(None)
    arguments.pictures.mkdir(exist_ok=True)
    table = np.column_stack([frame.numbers(name) for name in names])
    study(table, names, arguments.horizon, arguments.period, arguments.file.stem, arguments.pictures)
    print("\nA known signal in noise", calibration(), sep="\n")
