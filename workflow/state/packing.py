"""Keeps the steps of a parked run in a third of the memory, until something next looks at them."""

import pickle
from collections.abc import Iterator
from dataclasses import fields
from operator import attrgetter
from typing import Final, cast

from ..values.codec import Json
from .run import Run
from .states import COMPENSATING, READY, RUNNING, SLEEPING, WAITING_APPROVAL
from .step import StepRun

_MOST_STEPS: Final = 256
"""A larger run would be packed and unpacked at a cost that dwarfs each of its moves."""
_FIELDS: Final = [field.name for field in fields(StepRun)[1:]]
_RESULT: Final = _FIELDS.index("result")
_values = attrgetter(*_FIELDS)


def is_parked(run: Run) -> bool:
    """Whether it waits at a gate or in a sleep, and has no job or child at work."""
    if not run.live or len(run.steps) > _MOST_STEPS:
        return False
    states = {step.state for step in run.steps}
    return states.isdisjoint((READY, RUNNING, COMPENSATING)) and not states.isdisjoint(
        (WAITING_APPROVAL, SLEEPING)
    )


def is_packed(run: Run) -> bool:
    return isinstance(cast(object, run.steps), _PackedSteps)


def pack(run: Run) -> None:
    """Only between turns: within one, the rules hold on to steps."""
    run.steps = cast(list[StepRun], _PackedSteps(run))


class _PackedSteps:
    """Stands in for `Run.steps`, and puts the list back when it is used."""

    __slots__ = ("_kept", "_packed", "_run")

    def __init__(self, run: Run) -> None:
        kept: list[StepRun | Json | None] = []
        rows = []
        for step in run.steps:
            # Gates stay whole, so that listing them unpacks nothing. Items may be very many.
            if step.spec.traits.takes_decision or step.items is not None:
                kept.append(step)
            else:
                row = list(_values(step))
                # The context has the same text, so a copy would only add to it.
                kept.append(step.result)
                row[_RESULT] = None
                rows.append(row)
        self._run, self._kept, self._packed = run, tuple(kept), pickle.dumps(rows)

    def _unpacked(self) -> list[StepRun]:
        run = self._run
        if cast(object, run.steps) is self:
            rows, steps = iter(pickle.loads(self._packed)), []
            for spec, kept in zip(run.definition.steps, self._kept, strict=True):
                if isinstance(kept, StepRun):
                    steps.append(kept)
                else:
                    steps.append(StepRun(spec, *next(rows)))
                    steps[-1].result = kept
            run.steps = steps
        return run.steps

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[StepRun]:
        return iter(self._unpacked())

    def __getitem__(self, index: int) -> StepRun:
        kept = self._kept[index]
        still_packed = cast(object, self._run.steps) is self
        return kept if still_packed and isinstance(kept, StepRun) else self._unpacked()[index]

    def __setitem__(self, index: int, step: StepRun) -> None:
        self._unpacked()[index] = step

    def __eq__(self, other: object) -> bool:
        return self._unpacked() == other
