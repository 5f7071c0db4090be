"""Two tasks whose every call the test can see, hold up or break."""

import asyncio
from collections import defaultdict

import anyio
import pytest
from callboard import App, Conflict, Context, NonRetryable

PATIENCE = 20
"""Seconds. It only turns a hang into a failure."""


class Stage:
    """A call of "work" is named after its step, or its payload's `name`; one of "undo" is "undo <step>".

    A fan-out's item adds its index, as in "each[2]".
    """

    def __init__(self):
        self.app = App()
        self.calls = []
        self.keys = defaultdict(list)
        self.undone = {}
        self.broken = set()
        self._holds = {}
        self._reached = defaultdict(asyncio.Event)
        self._interrupted = defaultdict(asyncio.Event)

        @self.app.task(retry_delay=0)
        async def work(*, ctx: Context):
            name = ctx.payload.get("name", ctx.step)
            return await self._act(
                f"{name}[{ctx.payload['_index']}]" if "_index" in ctx.payload else name, ctx
            )

        @self.app.task(retry_delay=0)
        async def undo(result, ctx: Context):
            self.undone[ctx.step] = result
            await self._act(f"undo {ctx.step}", ctx)

    async def _act(self, name, ctx):
        self.calls.append(name)
        self.keys[name].append(ctx.idempotency_key)
        self._reached[name].set()
        if name in self._holds:
            try:
                await self._holds[name].wait()
            except asyncio.CancelledError:
                self._interrupted[name].set()
                raise
        if name in self.broken:
            raise NonRetryable(f"{name} broke")
        return f"{name} done"

    def hold(self, *names):
        self._holds.update((name, asyncio.Event()) for name in names)

    def release(self, *names):
        for name in names:
            self._holds.pop(name).set()

    async def reached(self, *names):
        for name in names:
            await happened(self._reached[name])

    async def interrupted(self, name):
        await happened(self._interrupted[name])


async def happened(event):
    with anyio.fail_after(PATIENCE):
        await event.wait()


async def finish(engine, workflow, context=None, **options):
    run = await engine.submit(workflow, context, **options)
    return await run.wait(PATIENCE)


async def finish_job(engine, task, payload=None, **options):
    job = await engine.enqueue(task, payload, **options)
    return await job.wait(PATIENCE)


async def entered(run, step, state):
    """The run's view, once a step (or with None, the run) has been in that state."""
    with anyio.fail_after(PATIENCE):
        async for event in run.events():
            if event.subject in ("run", "step") and (event.step, event.state) == (step, state):
                return await run.get()
    raise AssertionError(f"the run ended, and {step} was never {state}")


async def conflict(call):
    """The reason for which the call is refused."""
    with pytest.raises(Conflict) as refusal:
        await call
    return refusal.value.reason


def states(run):
    return {name: step.state for name, step in run.steps.items()}
