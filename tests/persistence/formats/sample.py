"""Makes the sample of today's format: `python tests/persistence/formats/sample.py`.

Run it once for each new format. A sample stands for its users' stores, so it is never made again.
"""

import asyncio
import gzip
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from callboard import App, Context, Engine, Peers, Workflow
from callboard.actors.contract.requests import WorkerProfile
from callboard.actors.runtime.clock import SystemClock
from callboard.persistence import admin
from callboard.persistence.journal import compression
from callboard.persistence.migrations import current_format
from callboard.workflow.state.outcome import Outcome

AWKWARD = {"text": 'Zoë \U0001f600 "\\', "big": 2**53 + 1, "real": 0.1 + 0.2, "nothing": None}


def path_of(format):
    return Path(__file__).with_name(f"{format}.sqlite.gz")


def shop(calls, stall=False):
    """With `stall`, some handlers never return, which leaves their runs half done."""
    app = App(name="shop")

    async def act(what, stalls):
        calls.append(what)
        if stall and stalls:
            await asyncio.Event().wait()

    @app.task(name="echo")
    async def echo(ctx: Context):
        await act(ctx.step or ctx.payload["say"], ctx.step == "stalled")
        return ctx.step or ctx.payload["say"]

    @app.task(name="square", limits=[app.limit("squares", concurrent=10, rate=(1000, 60))])
    async def square(n: int):
        await act(f"square {n}", n > 2)
        return n * n

    @app.task(name="total")
    async def total(numbers: list[int]):
        await act("total", False)
        return sum(numbers)

    @app.task(name="undo")
    async def undo(result: str):
        await act(f"undo {result}", True)

    app.schedule("daily", "0 3 * * *", echo, payload={"say": "daily"})
    return app


async def fill(store, then):
    """Leaves work of every kind in the store, and awaits `then()` while the engine is still open."""
    calls = []
    options = {"drain_timeout": 0, "clock": _LongAgo(), "peers": Peers(lease=0.5)}
    async with Engine(store, shop(calls, stall=True), **options) as engine:
        await (
            await engine.submit(Workflow("done").step("done", "echo"), AWKWARD, idempotency_key="k")
        ).wait()
        await engine.enqueue("doomed", AWKWARD)
        await engine.enqueue("echo", {"say": "later"}, delay=3600)
        await engine.pause_queue("paused")
        await engine.enqueue("echo", {"say": "paused"}, queue="paused")
        (doomed,) = await engine.host.work.claim(WorkerProfile("elsewhere"), 1, 30, 5)
        await engine.host.work.report([Outcome(doomed.job_id, doomed.token, "refused", error="no stock")])

        child = Workflow("child").step("stalled", "echo")
        fan = Workflow("fan").fan_out("squares", "square", items_from="numbers")
        saga = Workflow("saga").step("charge", "echo", compensate="undo").gate("check", after="charge")
        await engine.submit(Workflow("parent").sub_workflow("child", child))
        await engine.submit(fan.fan_in("total", "total", after="squares"), {"numbers": [1, 2, 3, 4]})
        await engine.submit(Workflow("nap").sleep("nap", 3600).step("woken", "echo", after="nap"))
        failing = await engine.submit(saga)
        await engine.list_runs()  # A checkpoint. What follows is only in the journal.

        await failing.reject("check", reason="fraud")
        await engine.submit(Workflow("gated").gate("go").step("approved", "echo", after="go"), AWKWARD)
        while not {"undo charge", "stalled", "square 4"} <= set(calls):
            await asyncio.sleep(0.005)
        await engine.list_queues()
        await then()


class _LongAgo(SystemClock):
    """So that every timer is due wherever the sample is opened."""

    def __init__(self):
        super().__init__()
        shift = datetime(2025, 1, 1, tzinfo=UTC).timestamp() - time.time()
        self.now = lambda: time.time() + shift


async def main():
    compression._LEAST_BYTES = 800  # So that the journal has entries of both forms.
    with tempfile.TemporaryDirectory() as folder:
        store, backup = Path(folder, "store.db"), Path(folder, "backup.db")
        await fill(store, lambda: admin.backup(store, backup))
        with path_of(current_format()).open("xb") as sample:
            sample.write(gzip.compress(backup.read_bytes(), mtime=0))


if __name__ == "__main__":
    asyncio.run(main())
