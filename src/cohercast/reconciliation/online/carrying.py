"""Carrying what a state has learned into one of another shape, and into a new one from past residuals."""

from dataclasses import replace

import numpy as np

from cohercast._checks import Floats
from cohercast._kernels.online.engine import MODES
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.online.layout import Field
from cohercast.reconciliation.online.model import Model
from cohercast.reconciliation.online.state import Key, State, shapes
from cohercast.reconciliation.online.windowed import row_weights, window_sums

_GAPPY = 2  # a row's status, as in stage.pxd
# In-sample errors flatter a model, and say nothing of its errors further ahead.
_WARM_SHARE, _MOST_WARM_ROWS, _GROWTH_WITH_HORIZON = 0.2, 10, 0.3


def carried(old: State, model: Model, members: slice = slice(None)) -> State:
    """A state for `model`, with what `old` holds for the horizons, nodes, levels and inputs that both have."""
    new, had = State(model, old.engine.position), shapes(old.model)
    horizons = {ahead: h for h, ahead in enumerate(old.model.settings.horizons)}
    for key, shape in shapes(model).items():
        source = Key(horizons.get(model.settings.horizons[key.horizon], -1), key.name)
        if source in had:
            new[key] = _by_labels(old[source][members], old.field(key.name), new.field(key.name))
        elif key.name in model.slot.fields and source.horizon >= 0:
            new[key] = np.full(shape, new.field(key.name).initial)
    outdated = set()
    if model.hierarchy is not old.model.hierarchy:
        _mark_gaps(new, set(old.model.hierarchy.leaves))
        outdated.add("learner/inverses_are")
        if not set(model.hierarchy.nodes) <= set(old.model.hierarchy.nodes):
            outdated.add("prior/age")
    for h in range(len(model.delays)):
        for name in outdated & model.state.fields.keys():
            new[Key(h, name)] = np.zeros(model.members)
        if old.model.sparse_window and not model.sparse_window:
            sum_window(new, h)
    return new


def sum_window(state: State, h: int) -> None:
    """Form K, L and H from a window's rows."""
    inputs, errors, weights, noise, learned = (
        state[Key(h, f"window/{name}")] for name in ("inputs", "errors", "weights", "noise", "learned")
    )
    sums = window_sums(inputs, errors, row_weights(weights, learned, state.model.candidates.forgetting), noise)
    for name, values in sums.items():
        state[Key(h, f"learner/{name}")] = values


def admit_models(state: State, old: tuple[str, ...]) -> None:
    """A new model has the record of one that was absent so far, which is the average's."""
    is_old = np.array([name in old for name in state.model.settings.models])
    for h in range(len(state.model.delays)):
        gram, weights = (state[Key(h, f"combiner/{name}")] for name in ("gram", "weights"))
        weights = np.where(is_old, weights / (weights @ is_old)[..., None], 0)
        mixtures = np.where(is_old[:, None], np.eye(len(is_old)), weights[..., None, :])
        state[Key(h, "combiner/gram")] = mixtures @ gram @ mixtures.swapaxes(-1, -2)
        weights = np.where(is_old, weights * is_old.mean(), 1 / len(is_old))
        state[Key(h, "combiner/weights")] = weights
        state[Key(h, "combiner/scores")] = np.log(weights / weights.max(axis=-1, keepdims=True))


def _by_labels(values: Floats, old: Field, new: Field) -> Floats:
    if all(before.labels == after.labels for before, after in zip(old.axes, new.axes, strict=True)):
        return values
    lead, sources, targets = values.shape[: values.ndim - len(old.axes)], [], []
    for before, after in zip(old.axes, new.axes, strict=True):
        place = {label: i for i, label in enumerate(before.labels)}
        targets.append([i for i, label in enumerate(after.labels) if label in place])
        sources.append([place[after.labels[i]] for i in targets[-1]])
    result = np.full((*lead, *new.shape), new.initial, float)
    result[..., *np.ix_(*targets)] = values[..., *np.ix_(*sources)]  # type: ignore[index, arg-type]
    return result


def _mark_gaps(state: State, old_leaves: set[str | int]) -> None:
    """A new leaf has no pending forecasts, nor have its ancestors; nor has it recent observations."""
    model = state.model
    for h in range(len(model.delays)):
        base, status = state[Key(h, "row/base")], state[Key(h, "row/status")]
        sums = model.hierarchy.aggregation_matrix @ base[..., model.k :].reshape(-1, model.m).T
        base[..., : model.k] += 0 * sums.T.reshape(*status.shape, model.k)
        state[Key(h, "row/base")] = base
        state[Key(h, "row/status")] = np.where(np.isnan(base).any(axis=-1) & (status > 0), _GAPPY, status)
        if model.hierarchy.period > 1:
            known = [leaf in old_leaves for leaf in model.hierarchy.leaves]
            state[Key(h, "queue/recent")] = np.where(known, state[Key(h, "queue/recent")], np.nan)


def warm_start(state: State, residuals: Floats, one_step: bool) -> None:
    """Learn from (rows, members, horizons, nodes) as from forecasts of zero, and keep that at a discount."""
    model, settings = state.model, state.model.settings
    if one_step:
        residuals = residuals * np.power(settings.horizons, _GROWTH_WITH_HORIZON)[:, None]
    strength = settings.strength
    if model.hierarchy.period > 1 and isinstance(strength, tuple):
        strength = float(np.mean(strength))
    changes = {"horizon": settings.horizons, "batch": model.members, "season": None, "update_every": 1}
    rehearsal = State(
        Model(
            Hierarchy(model.hierarchy._structure._replace(period=1)),
            replace(settings, strength=strength, nonnegative=False, feedback=False, models=(), **changes),  # type: ignore[arg-type]
            model.regressors,
            # Residuals come without their forecasts, so nothing may depend on those forecasts' sizes.
            constants={"errors": {"size_floor": 1e30}, "calibrator": {"largest_power": 0}},
            delays=[1] * len(model.delays),
        )
    )
    base = np.full((len(residuals) + 1, *rehearsal.model.call_shapes[0]), np.nan)
    base[:-1] = -residuals
    regressors = np.zeros((*base.shape[:-1], model.regressors)) if model.regressors else None
    observed = np.zeros((len(base), model.members, model.m))
    rehearsal.engine.advance(MODES["step"], True, base, observed, regressors, None, None, None)
    for h in range(len(model.delays)):
        rows = np.nanmax(rehearsal[Key(h, "errors/rows")], axis=-1)
        discount = np.minimum(_WARM_SHARE, _MOST_WARM_ROWS / np.maximum(rows, 1))
        for name, field in model.state.fields.items():
            if field.warm is not None:
                state[Key(h, name)] = (rehearsal[Key(h, name)].T * discount**field.warm).T
