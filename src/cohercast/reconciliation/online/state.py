"""A reconciler's memory: the engine, and its contents as named arrays."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cohercast._checks import Floats
from cohercast._kernels.online.engine import Engine
from cohercast.reconciliation.online.layout import Field
from cohercast.reconciliation.online.model import Model


class Key(NamedTuple):
    """One array of the state. It has the members first, and a pending one then the ticks, oldest first."""

    horizon: int  # an index
    name: str  # part/field

    def __str__(self) -> str:
        return f"{self.horizon}/{self.name}"


def shapes(model: Model) -> dict[Key, tuple[int, ...]]:
    return {
        Key(h, name): (model.members, *ticks, *field.shape)
        for h, delay in enumerate(model.delays)
        for record, ticks in ((model.state, ()), (model.slot, (delay,)))
        for name, field in record.fields.items()
    }


class State:
    """`position` is (ticks observed, whether this tick's forecasts are issued, whether any ever were)."""

    def __init__(self, model: Model, position: tuple[int, bool, bool] = (0, False, False)) -> None:
        self.model, self.engine = model, Engine(model)
        self.engine.position = position
        first, *others = self.engine.states
        for name, field in model.state.fields.items():
            if np.count_nonzero(field.initial):
                initial = model.state.view(first, name)
                if np.ndim(field.initial):
                    model.state.write(first, name, field.initial)
                else:  # the padding too, which may be divided by
                    initial[...] = field.initial
                for memory in others:
                    model.state.view(memory, name)[...] = initial

    def copy(self) -> State:
        old = self.model
        model = Model(old.hierarchy, old.settings, old.regressors, old.takes_stated, old.constants)
        with self.engine:
            other = State(model, self.engine.position)
            for mine, theirs in zip(self._memory, other._memory, strict=True):
                theirs[...] = mine
        return other

    @property
    def _memory(self) -> list[Floats]:
        return [*self.engine.states, *self.engine.queues]

    def __iter__(self) -> Iterator[Key]:
        return iter(shapes(self.model))

    def field(self, name: str) -> Field:
        return self.model.state.fields.get(name) or self.model.slot.fields[name]

    def __getitem__(self, key: Key) -> Floats:
        """A copy without padding, so that it depends on no detail of the kernel."""
        model = self.model
        if key.name in model.state.fields:
            values = model.state.read(self.engine.states[key.horizon], key.name)
        else:
            parts = self._pending(key.horizon)
            values = np.concatenate([model.slot.read(part, key.name) for part in parts], axis=2)
            status = np.concatenate([model.slot.view(part, "row/status") for part in parts], axis=2)
            values[status == 0] = 0  # what is left there is stale
        return values.reshape(len(values) * model.group, *values.shape[2:])[: model.members]

    def __setitem__(self, key: Key, values: Floats) -> None:
        """Spare lanes shadow the last member, and so take no branch of their own."""
        model = self.model
        lanes = np.arange(len(self.engine.states[0]) * model.group).reshape(-1, model.group)
        values = values[:, None] if model.group == 1 else values.take(lanes, axis=0, mode="clip")
        if key.name in model.state.fields:
            model.state.write(self.engine.states[key.horizon], key.name, values)
            return
        older, newer = self._pending(key.horizon)
        model.slot.write(older, key.name, values[:, :, : older.shape[2]])
        model.slot.write(newer, key.name, values[:, :, older.shape[2] :])

    def of_member(self, h: int, member: int) -> Floats:
        """A view of one model's state."""
        return self.engine.states[h][member // self.model.group, member % self.model.group, :]

    def _pending(self, h: int) -> tuple[Floats, Floats]:
        """The slots that await their outcomes, in two parts since the ring may wrap around."""
        queue, delay = self.engine.queues[h], self.model.delays[h]
        first = (self.engine.position[0] - delay) % queue.shape[2]
        older = queue[:, :, first : first + delay]
        return older, queue[:, :, : delay - older.shape[2]]
