"""A real leader between a store that the test can stall or break and a clock that it moves."""

import asyncio
from contextlib import asynccontextmanager
from random import Random

import anyio
from callboard import App, Engine
from callboard.actors.contract.requests import WorkerProfile
from callboard.persistence.sqlite.store import memory_store
from callboard.workflow.state.outcome import Outcome
from callboard.workflow.values.codec import decode

from tests.actors.worker_rig import HandClock

START = 1_800_000_000.0


class Valve:
    """While it is shut, the next caller to pass waits in it."""

    def __init__(self):
        self._opened = None
        self._armed = False

    def shut(self):
        self._opened, self._entered, self._armed = asyncio.Event(), asyncio.Event(), True

    def open(self):
        self._armed = False
        if self._opened is not None:
            self._opened.set()

    async def entered(self):
        with anyio.fail_after(20):
            await self._entered.wait()

    async def pass_through(self):
        if self._armed:
            self._armed = False
            self._entered.set()
            await self._opened.wait()


class FaultyStore:
    def __init__(self):
        self.real = memory_store()
        self.before_commit = Valve()
        self.after_select = Valve()
        self.refusal = None
        """Raised instead of committing."""
        self.lost_answer = None
        """Raised once, after committing."""
        self.batches = []

    def __getattr__(self, name):
        return getattr(self.real, name)

    async def commit(self, batch):
        self.batches.append(batch)
        await self.before_commit.pass_through()
        if self.refusal is not None:
            raise self.refusal
        await self.real.commit(batch)
        error, self.lost_answer = self.lost_answer, None
        if error is not None:
            raise error

    async def select(self, query):
        rows = await self.real.select(query)
        await self.after_select.pass_through()
        return rows

    async def close(self):
        """The next leader has the same store."""


class LeaderRig:
    """The test plays the workers, unless it starts the engine with some concurrency."""

    def __init__(self):
        self.store = FaultyStore()
        self.clock = HandClock()
        self.clock.time = START
        self.app = App()
        self.engine = None
        self._random = Random(1)

    async def start(self, concurrency=0, **options):
        """A second call restarts the engine."""
        if self.engine is not None:
            await self.engine.close()
        options = {"drain_timeout": 0, "clock": self.clock, "random": self._random, **options}
        self.engine = Engine(self.store, self.app, concurrency=concurrency, **options)
        await self.engine.start()
        self.leader = self.engine.host
        self.hub, self.work = self.leader.hub, self.leader.work
        await self.settle()
        return self.engine

    def declare(self, name, *limits):
        self.app.task(name=name, limits=limits)(lambda **_: None)

    async def attach(self, task):
        await self.work.attach(WorkerProfile("w", None, (self.app.tasks[task].declaration,)))

    async def settle(self):
        await until(lambda: self.hub.idle)

    async def advance(self, seconds):
        self.clock.advance(seconds)
        await self.settle()

    async def evict(self):
        """Waits long enough for finished work to leave memory."""
        for _ in range(3):
            await self.advance(2)

    async def claim(self, most=100, *, lease=30, worker="w", tasks=None, queues=None, wait=0):
        """With no `tasks`, as a worker that cannot name them, whose timeouts the leader enforces."""
        declared = tasks and tuple(self.app.tasks[name].declaration for name in tasks)
        return await self.work.claim(WorkerProfile(worker, queues, declared), most, lease, wait)

    async def report(self, deliveries, ending="completed", **details):
        result = "1" if ending == "completed" else None
        return await self.work.report(
            [Outcome(each.job_id, each.token, ending, result, **details) for each in deliveries]
        )


@asynccontextmanager
async def leader_rig():
    rig = LeaderRig()
    try:
        yield rig
    finally:
        rig.store.refusal = None
        rig.store.before_commit.open()
        rig.store.after_select.open()
        if rig.engine is not None:
            await rig.engine.close()
        await rig.store.real.close()


async def until(condition):
    """The store commits in a thread, which has no event to offer."""
    with anyio.fail_after(20):
        await asyncio.sleep(0)
        while not condition():
            await asyncio.sleep(0.001)


async def spin():
    """Lets everything run that does not wait for the store."""
    for _ in range(20):
        await asyncio.sleep(0)


def payloads(deliveries, key="n"):
    return [decode(delivery.payload)[key] for delivery in deliveries]
