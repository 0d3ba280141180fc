"""One function a picture. Each returns a `matplotlib.figure.Figure`, and none touches pyplot's state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import dates
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from cohercast._checks import Floats
from cohercast._tables import Table, cell
from cohercast.evaluation.summary import Summary
from cohercast.evaluation.tables import LEVEL
from cohercast.predictability.results import ratio
from cohercast.reconciliation.forecast import Forecast

STYLE: Any = {
    "text.parse_math": False,  # a name such as "$ sales $" stays text
    "text.usetex": False,
    "date.converter": "concise",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}
_MOST_LINES, _MOST_POINTS, _MOST_CHANNELS = 10, 4000, 40
_GREY = "#666666"


def _styled[**Arguments](draw: Callable[Arguments, Figure]) -> Callable[Arguments, Figure]:
    @wraps(draw)
    def styled(*arguments: Arguments.args, **options: Arguments.kwargs) -> Figure:
        with mpl.rc_context(STYLE):
            return draw(*arguments, **options)

    return styled


def _axes(title: str, x: str, y: str) -> tuple[Figure, Any]:
    figure = Figure((8.5, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.set(title=title, xlabel=x, ylabel=y)
    return figure, axes


def _short(name: object) -> str:
    text = cell(name)
    return text if len(text) <= 32 else text[:15] + "\N{HORIZONTAL ELLIPSIS}" + text[-16:]


def _legend(figure: Figure, handles: Mapping[Any, Any]) -> Figure:
    figure.legend(list(handles.values()), [_short(name) for name in handles], loc="outside right upper")
    return figure


def _lines(axes: Any, table: Table, group: str, x: str, y: str) -> dict[str, Any]:
    names = list(dict.fromkeys(table.columns[group]))[: 2 * _MOST_LINES]
    rows = {name: table[group] == name for name in names}
    return {
        name: axes.plot(table[x][at], table[y][at], "o-" if i < _MOST_LINES else "s--", markersize=4)[0]
        for i, (name, at) in enumerate(rows.items())
    }


def _bars(axes: Any, table: Table, x: str, y: str, order: Sequence[str] = ()) -> dict[str, Any]:
    places = list(dict.fromkeys(table.columns[x]))
    models = list(dict.fromkeys([*order, *table.columns["model"]]))[:_MOST_LINES]
    width, centres = 0.8 / len(models), np.arange(len(places))
    axes.set_xticks(centres, places, rotation=45 * (len(places) > 8))
    axes.grid(axis="x", visible=False)
    place, rows = np.array([places.index(name) for name in table.columns[x]]), table["model"]
    return {
        model: axes.bar(place[rows == model] - 0.4 + (i + 0.5) * width, table[y][rows == model], width)
        for i, model in enumerate(models)
    }


@_styled
def fan(
    forecast: Forecast,
    node: Any = None,
    outcome: ArrayLike | None = None,
    base: ArrayLike | None = None,
    rows: Any = slice(-120, None),
    times: ArrayLike | None = None,
) -> Figure:
    """One node's mean and its 50, 80 and 95% intervals. `rows` picks one line of forecasts from the leading axes.

    `times` has one for each entry of the first axis.
    """
    nodes = forecast.hierarchy.nodes
    if node is not None and node not in nodes:
        raise ValueError(f"there is no node {node!r}")
    column = 0 if node is None else nodes.index(node)

    def line(values: ArrayLike) -> Floats:
        return np.asarray(np.asarray(values)[..., column][rows])

    figure, axes = _axes(f"Reconciled forecast of {_short(nodes[column])}", "forecast number", "value")
    numbers = np.arange(len(forecast.mean)).reshape(-1, *[1] * (forecast.mean.ndim - 1))
    x, handles = line(np.broadcast_to(numbers, forecast.mean.shape)), {}
    if len(np.unique(x)) < len(x):
        x = np.arange(1.0, len(x) + 1)
    elif times is not None and len(np.unique(stamps := np.asarray(times)[x.astype(int)])) == len(x):
        x = stamps
        axes.set(xlabel="time")
    for level, shade in ((0.95, "#d6e6f4"), (0.8, "#a9cbe6"), (0.5, "#74add6")):
        if not np.isnan(forecast.variance).all():
            handles[f"{level:.0%} interval"] = axes.fill_between(
                x, *map(line, forecast.interval(level)), color=shade, linewidth=0
            )
    handles["reconciled"] = axes.plot(x, line(forecast.mean), color="#14517f", linewidth=1.2)[0]
    if base is not None:
        handles["base"] = axes.plot(x, line(base), "--", color="C1", linewidth=1)[0]
    if outcome is not None:
        handles["outcome"] = axes.plot(x, line(outcome), "k.", markersize=4)[0]
    return _legend(figure, handles)


@_styled
def rrmse(table: Table) -> Figure:
    """From `cohercast.rrmse_by_horizon`."""
    figure, axes = _axes("Gain from reconciling, by level and horizon", "horizon (ticks)", "fall in RMSE (%)")
    axes.axhline(0, color=_GREY, linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _legend(figure, _lines(axes, table, "level", "horizon", "rrmse"))


@_styled
def weights(ticks: ArrayLike, thetas: ArrayLike, inputs: Sequence[Any]) -> Figure:
    """From `Weights.theta` at several ticks, (ticks, inputs, leaves): the inputs that move the leaves' sum most."""
    total = np.asarray(thetas).sum(axis=2)
    figure, axes = _axes("Weights over time", "time", "weight, summed over the leaves")
    largest = np.sort(np.argsort(-np.abs(total[len(total) // 2 :]).mean(axis=0))[:_MOST_LINES])
    return _legend(figure, {inputs[i]: axes.plot(ticks, total[:, i])[0] for i in largest})


@_styled
def coverage(table: Table) -> Figure:
    """From `cohercast.coverage`."""
    figure, axes = _axes("Do the intervals hold?", "interval (%)", "coverage less the interval's (points)")
    gaps = Table(
        {"level": table["level"], "x": 100 * table["nominal"], "y": 100 * (table["coverage"] - table["nominal"])}
    )
    axes.axhline(0, color=_GREY, linewidth=1)
    return _legend(
        figure, {"within 2 points": axes.axhspan(-2, 2, color="#e5f1e0"), **_lines(axes, gaps, "level", "x", "y")}
    )


@_styled
def bound(mse_bound: ArrayLike, mse: Mapping[str, ArrayLike]) -> Figure:
    """Each model's error against the bound, for a sample of the instances."""
    figure, axes = _axes("Error against the linear bound", "MSE bound", "model's MSE")
    x, handles = np.ravel(mse_bound), {}
    usable = np.flatnonzero(x > 0)
    shown = np.random.default_rng(0).permutation(usable)[: _MOST_POINTS // max(1, len(mse))]
    for name, errors in list(mse.items())[:_MOST_LINES]:
        handles[name] = axes.plot(x[shown], np.ravel(errors)[shown], ".", markersize=4, alpha=0.45, markeredgewidth=0)[
            0
        ]
    if len(shown):
        ends = [x[shown].min(), x[shown].max()]
        handles["error = bound"] = axes.plot(ends, ends, color="black", linewidth=1)[0]
        axes.set(xscale="log", yscale="log")
        for axis in (axes.xaxis, axes.yaxis):  # the default labels are mathtext
            axis.set(major_formatter="{x:g}", minor_formatter="")
    return _legend(figure, handles)


@_styled
def drift(table: Table) -> Figure:
    """From `cohercast.drift`, or any table of origin, channel and scp."""
    dated = table["origin"].dtype.kind == "M"
    figure, axes = _axes("Predictability over time", "cutoff" if dated else "origin", "")
    origin = dates.date2num(table["origin"]) if dated else table["origin"]
    channels, channel = np.unique(table["channel"], return_inverse=True)
    known = ~np.isnan(table["scp"]) & (channel < _MOST_CHANNELS)
    shown, origins = min(len(channels), _MOST_CHANNELS), np.unique(origin[known] if known.any() else origin)
    columns = int(np.clip(known.sum() // (3 * shown), 1, 100))  # so that a sample leaves few cells empty
    starts = origins[:: -(-len(origins) // columns)]
    edges = [np.arange(shown + 1) - 0.5, np.r_[starts, origins[-1] + np.diff(origins).min(initial=origins[-1] + 1)]]
    sums, counts = (
        np.histogram2d(channel[known], origin[known], edges, weights=w)[0] for w in (table["scp"][known], None)
    )
    figure.colorbar(
        axes.pcolormesh(edges[1], edges[0], ratio(sums, counts), vmin=0, vmax=1), label="mean SCP (white: no data)"
    )
    axes.set_yticks(range(shown), [_short(name) for name in channels[:shown]])
    axes.set(ylabel=f"first {shown} of {len(channels):,} series" if len(channels) > shown else "")
    if dated:
        axes.xaxis_date()
    axes.invert_yaxis()
    axes.grid(visible=False)
    figure.set_figheight(max(3.0, 1.2 + 0.2 * shown))
    return figure


@_styled
def bands(summary: Summary) -> Figure:
    """Each model's pooled LUR in each band."""
    figure, axes = _axes("Linear signal used, by frequency band", "band", "pooled LUR")
    rows = _with_models(summary.bands(), "bands and models").rows()
    handles = _bars(axes, Table.from_rows([row for row in rows if row["band"] != LEVEL]), "band", "pooled_lur")
    return _legend(figure, handles | {"all of it": axes.axhline(1, color="black", linewidth=1)})


@_styled
def difficulty(summary: Summary) -> Figure:
    """Each model's error in each stratum: against the reference error, or in strata of SCP against the variance."""
    table = _with_models(summary.strata(), "models")
    if "scp" in table.columns:
        figure, axes = _axes("Error by difficulty", "SCP (hardest first)", "NMSE")
        return _legend(figure, _bars(axes, table, "scp", "nmse"))
    figure, axes = _axes("Error by difficulty", "difficulty (hardest first)", "MSE over the reference error")
    handles = _bars(axes, table, "difficulty", "relative_mse")
    return _legend(figure, handles | {"plain methods": axes.axhline(1, color="black", linewidth=1)})


@_styled
def skill(table: Table, models: Sequence[str]) -> Figure:
    """From a leaderboard's `by_difficulty` or `by_band`, with the models in this order."""
    part = next(iter(table.columns))
    figure, axes = _axes(f"Skill by {part}", part, "skill score")
    axes.axhline(0, color=_GREY, linewidth=1)
    return _legend(figure, _bars(axes, table, part, "skill_score", models))


def _with_models(table: Table, needs: str) -> Table:
    if "model" not in table.columns:
        raise ValueError(f"this picture needs a summary with {needs}")
    return table
