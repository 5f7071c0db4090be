"""A handler that outlasts its attempt keeps its place in a limit, until it ends or its worker is gone."""

import asyncio
import threading
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from callboard import App, Context, Engine, RemoteWorker
from callboard.actors.contract.service import Heartbeat

from tests.behaviour.stage import PATIENCE
from tests.transport.rpc.rig import WORKER, server_on, until


class Ledger:
    """`concurrent=1` as a lock. A handler given `stubborn` stays inside until the test lets it out."""

    def __init__(self, executor="thread"):
        self.app, self.inside, self.peak = App(), 0, 0
        self.let_out, self.told_to_stop = threading.Event(), threading.Event()

        def in_thread(ctx: Context, stubborn=False):
            self._enter()
            while stubborn and not self.let_out.wait(0.005):
                if ctx.cancelled:
                    self.told_to_stop.set()
            self.inside -= 1

        async def on_loop(stubborn=False):
            self._enter()
            try:
                await asyncio.sleep(3600 * stubborn)
            except asyncio.CancelledError:
                self.told_to_stop.set()
                await until(self.let_out.is_set)
                raise
            finally:
                self.inside -= 1

        limits = [self.app.limit("ledger", concurrent=1)]
        handler = in_thread if executor == "thread" else on_loop
        self.app.task(name="rebuild", limits=limits, max_retries=0)(handler)

    def _enter(self):
        self.inside += 1
        self.peak = max(self.peak, self.inside)

    async def occupy(self, engine, **options):
        first = await engine.enqueue("rebuild", {"stubborn": True}, **options)
        await until(lambda: self.inside)
        return first, await engine.enqueue("rebuild")

    async def check_held(self, engine, first, second, how):
        async def says_so():
            why = f"limit 'ledger' has no room: job {first.id} {how}, but its handler is still running"
            return (await engine.job(second.id).get()).waiting_for == why

        await until(self.told_to_stop.is_set)
        await until(says_so)
        self.let_out.set()
        assert ((await engine.job(second.id).wait(PATIENCE)).state, self.peak) == ("completed", 1)


@asynccontextmanager
async def worked(where, store, ledger):
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        if where == "local":
            engine = await enter(Engine(store, ledger.app, drain_timeout=0))
        elif where == "following":
            engine = await enter(Engine(store, concurrency=0))
            await enter(Engine(store, ledger.app, drain_timeout=0))
        else:
            server = await enter(server_on(store))
            engine = server._engine
            await enter(RemoteWorker(server.url, WORKER, ledger.app, drain_timeout=0))
        stack.callback(ledger.let_out.set)
        yield engine


@pytest.mark.parametrize("where", ["local", "following", "remote"])
@pytest.mark.parametrize("executor", ["thread", "async"])
@pytest.mark.parametrize("how", ["was cancelled", "timed out"])
async def test_the_place_is_held_until_the_handler_ends(tmp_path, where, executor, how):
    ledger = Ledger(executor)
    async with worked(where, tmp_path / "store.db", ledger) as engine:
        first, second = await ledger.occupy(engine, timeout=0.1 if how == "timed out" else 300)
        if how == "was cancelled":
            await first.cancel()
        await ledger.check_held(engine, first, second, how)
        assert (await first.get()).state == ("failed" if how == "timed out" else "cancelled")


async def test_the_place_is_held_across_a_change_of_leader(tmp_path):
    ledger, store = Ledger(), tmp_path / "store.db"
    async with Engine(store, concurrency=0) as leader, Engine(store, ledger.app, drain_timeout=0) as follower:
        first, second = await ledger.occupy(leader)
        await first.cancel()
        await leader.close()
        await ledger.check_held(follower, first, second, "was cancelled")


async def test_a_remote_worker_keeps_the_place_for_longer_than_its_lease(tmp_path):
    ledger = Ledger()
    async with (
        server_on(tmp_path / "store.db") as server,
        RemoteWorker(server.url, WORKER, ledger.app, lease=1),
    ):
        engine = server._engine
        first, second = await ledger.occupy(engine)
        await first.cancel()
        with pytest.raises(TimeoutError, match="its handler is still running"):
            await second.wait(1.6)
        await ledger.check_held(engine, first, second, "was cancelled")


async def test_a_drain_reports_the_end_of_a_handler_that_it_stopped(tmp_path):
    ledger, store = Ledger("async"), tmp_path / "store.db"
    async with Engine(store, concurrency=0) as leader, Engine(store, ledger.app, drain_timeout=0) as leaving:
        first, _ = await ledger.occupy(leader)
        closing = asyncio.create_task(leaving.close())

        async def held():
            return "was handed back, but its handler" in ((await first.get()).waiting_for or "")

        await until(held)
        ledger.let_out.set()
        await closing
        assert "no room" not in (await first.get()).waiting_for


async def straggling(rig):
    """The test is the worker, and has reported a handler as timed out but still running."""
    rig.declare("t", rig.app.limit("one", concurrent=1))
    await (await rig.start()).enqueue_many("t", [None] * 3, max_retries=0)
    claimed = await rig.claim(tasks=["t"], lease=30)
    await rig.report(claimed, "timed_out", handler="running")
    assert await rig.claim(worker="other") == []
    return claimed


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("end", ["reported", "silent", "died", "no longer listed"])
async def test_each_way_of_ending_frees_the_place_once(rig, end, restart):
    claimed = await straggling(rig)
    key = (claimed[0].job_id, claimed[0].token)
    if restart:
        await rig.start()
    for _ in range(3):
        await rig.evict()
        await rig.advance(15)
        await rig.work.heartbeat([Heartbeat(*key)], 30)
        await rig.work.reconcile("w", [key])
    assert await rig.claim(worker="other") == []
    if end == "reported":
        await rig.report(claimed * 2, "timed_out", handler="ended_since")
    elif end == "silent":
        await rig.advance(31)
    elif end == "died":
        await rig.work.detach("w", died=True)
    else:
        await rig.work.reconcile("w", [])
    assert len(await rig.claim(worker="other")) == 1
    await rig.start()
    assert (rig.hub.stragglers.held, await rig.claim()) == ({}, [])


async def test_the_two_reports_may_arrive_in_either_order(rig):
    rig.declare("t", rig.app.limit("one", concurrent=1))
    first, _ = await (await rig.start()).enqueue_many("t", [None] * 2, max_retries=0)
    claimed = await rig.claim(tasks=["t"])
    for handler in ("ended_since", "running"):
        await rig.report(claimed, "timed_out", handler=handler)
    assert [attempt.ending for attempt in (await first.get()).attempts] == ["timed_out"]
    assert len(await rig.claim()) == 1


async def test_a_closed_engine_holds_no_place(tmp_path):
    ledger, store = Ledger(), tmp_path / "store.db"
    async with Engine(store, ledger.app, drain_timeout=0) as engine:
        first, second = await ledger.occupy(engine)
        await first.cancel()
    async with Engine(store, Ledger().app) as engine:
        assert (await engine.job(second.id).wait(10)).state == "completed"
    ledger.let_out.set()
