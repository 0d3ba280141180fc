"""The case study of Rønlev-Knudsen, Madsen and Møller, on any hourly file of a time and a heat load.

python examples/heat_study.py heat.csv pictures/
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import cohercast as cc
from cohercast.demo import block_forecasts
from cohercast.io import reading

DAY = cc.Hierarchy.temporal([24, 12, 6, 1])
STRENGTHS = (0.1, 3.0, 30.0, 300.0, 3000.0)
WARM_UP = 720


def study(load, train, pictures):
    base, observed, outcome = block_forecasts(load, DAY, train)

    def run(**settings):
        return cc.OnlineReconciler(DAY, **settings).run(base, observed)

    def gains(forecast):
        return cc.rrmse_by_horizon(forecast, base, outcome, WARM_UP)

    hourly = run()
    levels, by_horizon = cc.evaluate(hourly, base, outcome, WARM_UP), gains(hourly)
    print("Default settings, by level", levels, sep="\n")
    print(
        f"Gains at {(by_horizon['rrmse'] > 0).sum()} of {len(by_horizon)} blocks; the least is "
        f"{by_horizon['rrmse'].min():.2f}%"
    )

    # Daily updates learn from one hour of the day, so judge them on that hour as well as on all.
    rows = []
    for name, forecast in (("hourly", hourly), ("daily", run(update_every=24))):
        for hours, step in (("all", 1), ("of the update", 24)):
            kept = np.where(np.arange(len(base))[:, None] % step == 0, outcome, np.nan)
            gain = cc.evaluate(forecast, base, kept, WARM_UP)["rrmse"]
            rows.append({"updates": name, "hours": hours, **dict(zip(DAY.levels, gain, strict=True))})
    print("\nRRMSE by how often the weights are updated", cc.Table.from_rows(rows), sep="\n")

    ahead = np.array([1, 2, 3, 6, 12, 24])
    for prior in ("bottom_up", "variance"):
        columns = {
            f"strength {s:g}": gains(run(forgetting=0.995, strength=s, prior=prior))["rrmse"][6 + ahead]
            for s in STRENGTHS
        }
        print(
            f"\nRRMSE of single hours, shrinking toward {prior}", cc.Table({"hours ahead": ahead, **columns}), sep="\n"
        )

    weeks = (len(base) - WARM_UP) // 168
    tracked, realised = (
        np.nanmean(values[WARM_UP:][: 168 * weeks].reshape(weeks, 168, -1), axis=1)
        for values in (hourly.variance, (outcome - hourly.mean) ** 2)
    )
    print(
        f"\nTracked over realised variance: {np.mean(tracked.mean(axis=0) / realised.mean(axis=0)):.2f}; "
        "weekly correlation of their logarithms for the day's total: "
        f"{np.corrcoef(np.log([tracked[:, 0], realised[:, 0]]))[0, 1]:.2f}"
    )
    figure = Figure((8.5, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(np.sqrt(realised[:, 0]), "k.", label="realised")
    axes.plot(np.sqrt(tracked[:, 0]), label="tracked")
    axes.set(xlabel="week", ylabel="RMS error of the day's total", ylim=0)
    axes.legend(frameon=False)
    figure.savefig(pictures / "heat-variance.png", dpi=90)
    cc.report.rrmse(by_horizon).savefig(pictures / "heat-rrmse.png", dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="one row an hour, in order; the first numeric column is used")
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--train", type=int, default=8760, help="hours that the base models are fitted on")
    arguments = parser.parse_args()
    frame = reading.read(arguments.file, reading.Dialect())
    arguments.pictures.mkdir(exist_ok=True)
    study(frame.numbers(frame.models(None)[0]), arguments.train, arguments.pictures)
