"""Starts runs for the signals that were sent with `start`.

Such a signal carries its run, so that another can be started if the one that has it ends without reading it.
"""

from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any

from ...persistence.journal.journal import Journal
from ...workflow.formats.parse import from_graph
from ...workflow.rules import signals
from ...workflow.rules.keys import Keyed
from ...workflow.state.inbox import BUNDLE, USED, Signal
from ...workflow.state.run import Run
from ..contract.requests import NewRun
from ..leader.live_runs import LiveRuns
from .bundles import Bundles
from .held import HeldSignals
from .receipts import note_delivered

_NOT_CARRIED = ("definition", "keyed", "idempotency_key")
_compiled = lru_cache(maxsize=16)(from_graph)


def carried(new: NewRun, run: Run) -> dict[str, Any]:
    """`new` as `Signal.start`, for that run's inbox. It leaves out a graph that is the run's own."""
    given = new.definition
    start = {each.name: getattr(new, each.name) for each in fields(new) if each.name not in _NOT_CARRIED}
    start.update(context=given.context | new.context, metadata=new.metadata or given.metadata)
    start["graph"] = None if given.digest == run.definition.digest else given.graph_text
    return {name: value for name, value in start.items() if value is not None}


def used(signal: Signal) -> Signal:
    return signal._replace(start=signal.start | {USED: True})


def _new_run(start: dict[str, Any], run: Run) -> NewRun:
    values = start.copy()
    values.pop(USED, None)
    values.pop(BUNDLE, None)
    graph = values.pop("graph", None)
    # The run's own definition may have a context and metadata, which `start` has taken the place of.
    definition = replace(run.definition, context={}) if graph is None else _compiled(graph)
    return NewRun(definition, **values)


@dataclass(eq=False, slots=True)
class Starts:
    _journal: Journal
    _runs: LiveRuns
    _bundles: Bundles
    _held: HeldSignals

    def start(self, tenant: str, key: str, new: NewRun, awaits_held: bool = False) -> Run:
        """The run was checked when its signal was sent. It starts even if the limits are lower by now."""
        return self._runs.start(tenant, replace(new, keyed=Keyed(key)), awaits_held=awaits_held)

    def pass_on(self, run: Run) -> Run | None:
        """For a keyed run that reads no more. Gives the run that it starts, if it has such signals."""
        if run.inbox is None or run.key is None:
            return None
        if not (unread := list(filter(run.inbox.starts_another, run.inbox.unread()))):
            return None
        with self._held.later(run.tenant, run.key):  # Those were sent after these.
            successor = self.start(run.tenant, run.key, _new_run(unread[0].start, run), unread[0].is_bundle)
        if successor.definition.digest != run.definition.digest:
            unread = [signal.with_graph(run.definition.graph_text) for signal in unread]
        moved = self._bundles.pack([used(unread[0]), *unread[1:]], successor)
        note_delivered(self._journal, successor, moved)
        self._runs[run.id].tell(signals.pass_on, successor.id)
        self._runs[successor.id].tell(signals.deliver, moved)
        return successor

    def key_left(self, run: Run) -> None:
        self.pass_on(run)
