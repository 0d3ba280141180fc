"""A reconciler's memory: the engine, and its contents as named arrays."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from cohercast._checks import Floats, refuse_dense
from cohercast._kernels.engine import Engine
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.online.layout import Record
from cohercast.reconciliation.online.model import Model
from cohercast.reconciliation.online.settings import Settings
from cohercast.reconciliation.online.windowed import WindowSolver, window_shapes

_TOTAL_LIMIT = 16 * 2**30  # bytes over all members and horizons


class State:
    """Sizes are checked on construction; nothing large is allocated before `allocate`."""

    engine: Engine

    def __init__(self, hierarchy: Hierarchy, settings: Settings, regressors: int) -> None:
        self.hierarchy, self.settings, self.regressors = hierarchy, settings, regressors
        self.members = settings.batch or 1
        self.models = [Model(hierarchy, settings, h, regressors) for h in range(len(settings.horizons))]
        self._group: int = self.models[0].kernel.group
        rows = settings.window or 0
        each = sum(m.state.size + m.delay * m.slot.size + rows * (m.p + m.m) for m in self.models)
        refuse_dense(
            "the state, with its pending forecasts,",
            self.members * each,
            "use a smaller batch, horizon or window",
            _TOTAL_LIMIT,
        )

        series = len(hierarchy.leaves) // hierarchy.period
        members = settings.lead_shape[: settings.batch is not None]
        self.base_shape = (*settings.lead_shape, len(hierarchy.nodes))
        self.observed_shape = members if hierarchy.period > 1 and series == 1 else (*members, series)
        self.regressor_shape = (*settings.lead_shape, regressors)

    def allocate(self) -> "State":
        shapes = (self.base_shape, self.observed_shape, self.regressor_shape)
        self.engine = Engine(self.models, shapes, self.members, self.settings.workers, self.models[0].kernel.address)
        for model, states in zip(self.models, self.engine.states, strict=True):
            model.initialise(states)
            self.engine.window_solvers.append([] if model.dense else [WindowSolver(model, own) for own in states[:, 0]])
        return self

    def of_member(self, h: int, member: int) -> Floats:
        """A view of one model's state."""
        return self.engine.states[h][member // self._group, member % self._group, :]

    def read(self, record: Record, memory: Floats, name: str) -> Floats:
        """A copy of one field, with the members along its first axis."""
        values = record.read(memory, name)
        return values.reshape(-1, *values.shape[2:])[: self.members]

    def _write(self, record: Record, memory: Floats, name: str, values: Floats) -> None:
        """Spare lanes shadow the last member, and so take no branch of their own."""
        lanes = np.arange(len(memory) * self._group).reshape(-1, self._group)
        record.write(memory, name, values.take(lanes, axis=0, mode="clip"))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of every array that `export` gives."""
        shapes: dict[str, tuple[int, ...]] = {}
        for h, model in enumerate(self.models):
            shapes |= {f"{h}/state/{name}": (self.members, *model.state.shape(name)) for name in model.state.fields}
            for name in model.slot.fields:
                shapes[f"{h}/queue/{name}"] = (self.members, model.delay, *model.slot.shape(name))
            if not model.dense:
                shapes |= {f"{h}/rows/{name}": (self.members, *shape) for name, shape in window_shapes(model).items()}
        return shapes

    def export(self) -> dict[str, Floats]:
        """Copies of the state without padding, so that they depend on no detail of the kernel."""
        arrays = {key: self.read(record, memory, name) for key, record, memory, name in self._fields()}
        for key, rows in self._window_rows():
            arrays[key] = np.stack(rows)
        return arrays

    def restore(self, arrays: Mapping[str, Floats]) -> None:
        for key, record, memory, name in self._fields():
            self._write(record, memory, name, arrays[key])
        for key, rows in self._window_rows():
            for target, values in zip(rows, arrays[key], strict=True):
                target[...] = values

    def with_regressors(self, count: int) -> "State":
        """A copy with room for regressors. Before any forecast, only the clock and the temporal window exist."""
        grown = State(self.hierarchy, self.settings, count).allocate()
        grown.engine.position = self.engine.position
        if self.hierarchy.period > 1:
            window = self.read(self.models[0].state, self.engine.states[0], "window")
            grown._write(grown.models[0].state, grown.engine.states[0], "window", window)
        return grown

    def with_horizons(self, horizons: tuple[int, ...]) -> "State":
        """A copy with further horizons, which start from nothing."""
        grown = State(self.hierarchy, replace(self.settings, horizon=horizons), self.regressors).allocate()
        arrays = grown.export()
        for key, values in self.export().items():
            h, _, rest = key.partition("/")
            arrays[f"{horizons.index(self.settings.horizons[int(h)])}/{rest}"] = values
        grown.restore(arrays)
        grown.engine.position = self.engine.position
        return grown

    def _fields(self) -> Iterator[tuple[str, Record, Floats, str]]:
        for h, model in enumerate(self.models):
            for part, record, memory in (
                ("state", model.state, self.engine.states),
                ("queue", model.slot, self.engine.queues),
            ):
                for name in record.fields:
                    yield f"{h}/{part}/{name}", record, memory[h], name

    def _window_rows(self) -> Iterator[tuple[str, list[Floats]]]:
        for h, solvers in enumerate(self.engine.window_solvers):
            for name in solvers[0].rows if solvers else ():
                yield f"{h}/rows/{name}", [solver.rows[name] for solver in solvers]
