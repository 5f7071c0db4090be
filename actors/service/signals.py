"""The service's operations that send signals."""

from ...workflow.errors import NotFound
from ...workflow.messages import show
from ...workflow.rules import signals
from ...workflow.rules.keys import Keyed
from ...workflow.state.inbox import Signal
from ...workflow.state.run import Run
from ..contract.requests import NewRun, NewSignal, check_signal_options
from ..signals.held import Shelf
from ..signals.receipts import note_delivered, receipt_id
from ..signals.starts import carried, used
from .base import write
from .runs import RunCalls


class SignalCalls(RunCalls):
    __slots__ = ()

    def _stamped(self, new: NewSignal) -> Signal:
        self._hub.journal.backpressure.charge(len(new.data))
        return Signal(new.name, new.data, self._hub.clock.now(), new.idempotency_key)

    @write
    async def signal_run(self, run_id: str, signal: NewSignal) -> None:
        async with self._commanded(run_id, with_children=False) as supervisor:
            if self._hub.held_signals.owes(run_id):  # They were sent first.
                await self._hub.held_signals.collect(run_id)
            supervisor.ask(signals.send, self._stamped(signal))

    @write
    async def signal_key(
        self, key: str, signal: NewSignal, hold: float | None = None, start: NewRun | None = None
    ) -> str | None:
        check_signal_options(hold, start)
        hub, tenant = self._hub, self._tenant
        if start is not None:
            hub.runs.check(start)
        receipts = [] if signal.idempotency_key is None else [receipt_id(tenant, key, signal.idempotency_key)]
        # Asking as if to replace it brings the workflow's last run in the key's line to hand.
        ask = (Keyed(key), "") if start is None else (Keyed(key, "replace"), start.definition.name)
        async with hub.held_signals.shelf(tenant, key, *receipts, whole=hold is None) as shelf:
            while True:
                async with hub.keys.runs.ready(tenant, [ask], with_holder=True):
                    for receipt in filter(None, map(shelf.row, receipts)):
                        first: str | None = receipt.reply[0]
                        return first
                    holder = hub.keys.runs.holder(tenant, key)
                    if holder is not None and signals.refusal(holder, signal.name) is None:
                        # Held signals go first. One may end the run, so the loop then goes round again.
                        if shelf.is_read() and not hub.held_signals.give(shelf, holder):
                            return self._send(holder, self._stamped(signal), start)
                    elif start is not None:
                        return self._start_with(shelf, holder, self._stamped(signal), start)
                    elif hold is None:
                        raise _no_run(key, holder)
                    elif not shelf.may_be_full() or shelf.is_read():
                        hub.held_signals.hold(shelf, self._stamped(signal), hold)
                        return None
                await hub.held_signals.after_a_slice()
                await shelf.read(shelf.ids())

    def _start_with(self, shelf: Shelf, stopping: Run | None, signal: Signal, start: NewRun) -> str:
        """Earlier signals may have started a run that waits for the key. This one must follow them there."""
        hub, name = self._hub, start.definition.name
        _, run = hub.keys.runs.rival(shelf.tenant, Keyed(shelf.key, "replace"), name) or (None, None)
        if stopping is not None:
            run = hub.signal_starts.pass_on(stopping) or run
        if run is not None and signals.refusal(run, signal.name) is None:
            hub.held_signals.give(shelf, run, whole=True)
            return self._send(run, signal, start)
        run = hub.signal_starts.start(shelf.tenant, shelf.key, start)
        hub.held_signals.give(shelf, run, whole=True)
        # In the run's first turn, so that it has the signal however soon it ends.
        hub.runs[run.id].tell(signals.deliver, [used(signal._replace(start=carried(start, run)))])
        note_delivered(hub.journal, run, [signal])
        return run.id

    def _send(self, run: Run, signal: Signal, start: NewRun | None) -> str:
        if start is not None:
            signal = signal._replace(start=carried(start, run))
        self._hub.runs[run.id].ask(signals.send, signal)
        note_delivered(self._hub.journal, run, [signal])
        return run.id


def _no_run(key: str, holder: Run | None) -> NotFound:
    why = "no run is active" if holder is None else f"run {holder.id} is stopping, and no other is active"
    return NotFound(f"{why} for the key {show(key)}; give hold to keep the signal, or start to start a run")
