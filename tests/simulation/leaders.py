"""Leaders' lives and deaths, and the lines on which others call them."""

import asyncio
from itertools import count
from random import Random

from callboard.actors.leader.leader import lead
from callboard.actors.leader.options import LeaderOptions
from callboard.persistence.store import Deposed, StoreUnavailable
from callboard.workflow.errors import OutcomeUnknown, Unavailable

from tests.simulation.local_worker import LocalWorker
from tests.simulation.store import FaultyStore


class Term:
    """One leader, from its election to its end."""

    def __init__(self, world):
        self._world = world
        self.store = FaultyStore(world, self)
        self.leader = None
        """None during recovery."""
        self.dead = False
        self.over = False
        self.calls = {}
        self._worker = None
        self._leave = asyncio.Event()
        world.dice.count("leaders", self.store.epoch)
        self._task = world.spawn(self._live(Random(world.dice.random())))

    @property
    def serving(self):
        return self.leader is not None and not self.over

    async def _live(self, random):
        world = self._world
        options = LeaderOptions(
            clock=world.clock,
            random=random,
            is_dead=world.known_dead.__contains__,
            retention=world.retention,
            declarations=world.workload.declarations,
        )
        try:
            async with lead(self.store, self.store.epoch, options) as self.leader:
                self.leader.start_schedules()
                if world.has_local_worker:
                    self._worker = world.idle_workers.pop() if world.idle_workers else LocalWorker(world)
                    self._worker.connect(self.leader.hub)
                await self._leave.wait()
                if self._worker:
                    await self._worker.drain()
                await self.leader.flush()
        except* Deposed:
            assert self.store.epoch != world.disk.epoch, "deposed: the store refused its own leader"
        except* (StoreUnavailable, Unavailable):
            assert self.leader is None, "internal error: a passing fault in the store ended the leader"
        finally:
            self._end()

    def _end(self):
        if not self.over:
            self.over = True
            if self._worker:
                self._worker.disconnect(killed=self.dead)
            self._world.term_ended(self)

    def crash(self):
        """Nothing more is heard from it."""
        if not self.over:
            self._world.dice.count("crashes", self.store.epoch)
            self.dead = True
            for call in self.calls:
                call.cancel()
            self.resign()

    def resign(self):
        """Its process lives on, with its worker, and answers the calls that it has."""
        self._end()
        self._task.cancel()

    def leave(self):
        self._leave.set()


class Line:
    """A caller keeps to one leader until a call fails, so it may be talking to one that was deposed."""

    def __init__(self, world):
        self._world, self._dice = world, world.dice
        self._term = None

    async def call(self, operation):
        """Runs `operation(leader)` at the leader, so that its checks see the disk as the reply leaves."""
        world, dice = self._world, self._dice
        await asyncio.sleep(dice.span(world.latency))
        term = self._term if self._term and self._term.serving else world.term
        self._term = None
        if not term.serving:
            raise Unavailable("no leader answers")
        if dice.strikes("request lost"):
            raise OutcomeUnknown("no reply")
        dice.counts["calls to a deposed leader"] += term is not world.term
        call = world.spawn(_answer(operation, term.leader))
        term.calls[call] = None
        call.add_done_callback(term.calls.pop)
        await asyncio.wait([call], timeout=dice.span(0.5) if dice.strikes("caller hangs up") else None)
        if not call.done() and dice.chance(0.5):
            call.cancel()
        if not call.done() or call.cancelled() or call.result() is None or dice.strikes("reply lost"):
            raise OutcomeUnknown("no reply")
        reply, refusal = call.result()
        if refusal:
            raise refusal("the leader said so")
        self._term = term
        return reply

    async def insist(self, operation):
        """Repeats `operation(leader, repeated)` until it is answered."""
        repeated = False
        for failures in count():
            try:
                return await self.call(lambda leader, repeated=repeated: operation(leader, repeated))
            except OutcomeUnknown:
                repeated = True
                self._dice.count("calls repeated")
            except Unavailable:
                pass
            await self.back_off(failures)

    async def back_off(self, failures):
        await asyncio.sleep(self._dice.random() * min(0.05 * 4**failures, 3))


async def _answer(operation, leader):
    try:
        return await operation(leader), None
    except Unavailable as refusal:
        return None, type(refusal)
