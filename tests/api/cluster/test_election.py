"""Leading, following and changing between them, with every engine on the test's own loop."""

import asyncio
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest
from callboard import App, Context, Engine, NotFound, Peers, Unavailable, Workflow
from callboard.persistence.postgres.store import PostgresStore
from callboard.persistence.store import StoreUnavailable

from tests.api.cluster.rig import (
    PATIENCE,
    Holder,
    end_term,
    endings,
    everything,
    hub_of,
    progress_kept_by,
    until,
)

GATED = Workflow("gated").gate("go")


@pytest.fixture
async def open_engine(store):
    async with AsyncExitStack() as stack:
        yield lambda app=None, **options: stack.enter_async_context(
            Engine(store, app, **{"drain_timeout": 0, **options})
        )


def depose(postgres, url):
    """As if its lease had run out and another had come and gone."""
    postgres.sql(
        "UPDATE callboard.lease SET holder = NULL; UPDATE callboard.progress SET epoch = epoch + 1", url
    )


async def test_waits_events_and_running_jobs_go_on_when_the_leader_leaves(open_engine):
    holder = Holder()
    leader = await open_engine()
    followers = [await open_engine(holder.app, queues=queue) for queue in "ab"]
    jobs = [await holder.hold(followers[0], queue) for queue in "ab"]
    runs = [await follower.submit(GATED) for follower in followers]

    async def events(run):
        return [event async for event in run.events()]

    streams = [asyncio.create_task(events(run)) for run in runs]
    waits = [asyncio.create_task(run.wait()) for run in runs]
    await followers[0].stats()
    await leader.close()
    for run, stream, wait in zip(runs, streams, waits, strict=True):
        await run.approve("go")
        assert ((await wait).state, await stream) == ("completed", await run.history())
    assert {follower.role for follower in followers} == {"leader", "follower"}
    holder.released.set()
    assert [endings(await job.wait(PATIENCE)) for job in jobs] == [["completed"]] * 2
    assert set(holder.starts.values()) == {1}


async def test_a_new_leader_keeps_count_of_its_slots_and_can_cancel_what_it_was_running(open_engine):
    holder = Holder()
    leader, follower = await open_engine(), await open_engine(holder.app, concurrency=1)
    first = await holder.hold(follower)
    await leader.close()
    second = await follower.enqueue("hold")
    assert (await second.get()).state == "pending"
    await first.cancel()
    await until(lambda: holder.running == {second.id})


@pytest.mark.parametrize("next_role", ["leader", "follower"])
async def test_progress_made_between_two_leaders_reaches_the_next_attempt(next_role, postgres, postgres_url):
    app, started = App(), asyncio.Event()

    @app.task(max_retries=1, retry_delay=0)
    async def resumable(ctx: Context):
        if ctx.attempt > 1:
            return ctx.last_progress
        started.set()
        await until(lambda: working.role is None, every=0)
        ctx.progress("half way")
        raise ConnectionError

    working, other = Engine(postgres_url, app), Engine(postgres_url)
    first, second = (other, working) if next_role == "leader" else (working, other)
    async with first, second:
        job = await working.enqueue(resumable)
        await started.wait()
        if next_role == "leader":
            await other.close()
        else:
            end_term(working)
        assert ((await job.wait(PATIENCE)).result, working.role) == ("half way", next_role)


async def test_the_progress_of_finished_jobs_is_let_go(tmp_path):
    app, store = App(), tmp_path / "store.db"

    @app.task
    async def note(ctx: Context):
        ctx.progress(1)

    async with (
        Engine(store, app, concurrency=2) as leader,
        Engine(store, app, concurrency=2, queues="q") as other,
    ):
        jobs = [
            *await leader.enqueue_many(note, [{}] * 60),
            *await other.enqueue_many(note, [{}] * 200, queue="q"),
        ]
        assert {(await job.wait(PATIENCE)).progress for job in jobs} == {1}
        assert max(len(progress_kept_by(engine)) for engine in (leader, other)) < 40


async def test_a_leader_goes_on_leading_while_it_drains(open_engine):
    holder = Holder()
    leader, follower = await open_engine(holder.app, drain_timeout=PATIENCE), await open_engine()
    job = await holder.hold(follower)
    closing = asyncio.create_task(leader.close())
    unclaimed = await follower.enqueue("hold")
    assert follower.role == "follower"
    holder.released.set()
    await closing
    assert (endings(await job.get()), endings(await unclaimed.get())) == (["completed"], [])


async def test_a_follower_that_leaves_hands_its_jobs_back_at_no_cost(open_engine):
    holder = Holder()
    leader, follower = await open_engine(), await open_engine(holder.app)
    job = await holder.hold(leader)
    await follower.close()
    view = await job.get()
    assert (view.state, view.retry_count, endings(view)) == ("pending", 0, ["released"])
    assert await leader.list_workers() == []


async def test_every_call_takes_effect_once_while_leaders_come_and_go(open_engine):
    engines = [await open_engine() for _ in range(4)]
    acknowledged, enough = [], asyncio.Event()

    async def keep_calling():
        while not enough.is_set():
            acknowledged.append((await engines[-1].enqueue("work")).id)

    async with asyncio.TaskGroup() as callers:
        for _ in range(5):
            callers.create_task(keep_calling())
        for engine in engines[:-1]:
            await until(lambda goal=len(acknowledged) + 20: len(acknowledged) > goal)  # noqa: B008
            await engine.close()
        await until(lambda: engines[-1].role == "leader")
        enough.set()
    assert sorted(job.id for job in await everything(engines[-1].list_jobs)) == sorted(acknowledged)


@pytest.mark.parametrize("stored", [True, False], ids=["after its commit", "before its commit"])
async def test_a_call_and_an_outcome_in_a_leader_that_is_deposed_take_effect_once(
    stored, postgres, postgres_url, monkeypatch
):
    holder, commit, caught, freed = Holder(), PostgresStore.commit, asyncio.Event(), asyncio.Event()

    async def cut_off(store, batch):
        monkeypatch.undo()
        if stored:
            await commit(store, batch)
        caught.set()
        await freed.wait()
        raise StoreUnavailable("the connection was lost")

    async with Engine(postgres_url, holder.app) as deposed, Engine(postgres_url) as successor:
        job = await holder.hold(deposed)
        await deposed.list_jobs()
        monkeypatch.setattr(PostgresStore, "commit", cut_off)
        call = asyncio.create_task(deposed.enqueue("work"))
        await caught.wait()
        holder.released.set()
        await until(lambda: not holder.running)
        depose(postgres, postgres_url)
        await until(lambda: successor.role == "leader" or call.done())
        freed.set()
        handle = await call
        assert [each.id for each in (await successor.list_jobs(task="work")).items] == [handle.id]
        assert (endings(await job.wait(PATIENCE)), holder.starts[job.id]) == (["completed"], 1)


async def test_a_lone_leader_that_is_deposed_starts_afresh_and_keeps_its_running_job(postgres, postgres_url):
    holder = Holder()
    async with Engine(postgres_url, holder.app) as engine:
        job = await holder.hold(engine)
        depose(postgres, postgres_url)
        await engine.enqueue("work")
        holder.released.set()
        assert endings(await job.wait(PATIENCE)) == ["completed"]


async def test_opening_rides_out_an_outage_during_recovery(postgres, postgres_url, monkeypatch):
    async with Engine(postgres_url) as engine:
        runs = await asyncio.gather(*(engine.submit(Workflow("w").step("s", "hold")) for _ in range(100)))
    holder, select, restarts = Holder(), PostgresStore.select, []
    holder.released.set()

    async def select_as_it_stops(store, query):
        if query.table.name == "run_facts":
            monkeypatch.undo()
            await asyncio.to_thread(postgres.stop, "immediate")
            restarts.append(asyncio.create_task(asyncio.to_thread(postgres.start)))
        return await select(store, query)

    monkeypatch.setattr(PostgresStore, "select", select_as_it_stops)
    try:
        async with Engine(postgres_url, holder.app) as engine:
            assert {(await engine.run(run.id).wait(PATIENCE)).state for run in runs} == {"completed"}
    finally:
        await asyncio.gather(*restarts)
    assert restarts


async def test_a_passive_engine_starts_nothing_and_gives_way_to_a_real_one(open_engine):
    holder = Holder()
    holder.app.schedule("often", "* * * * * *", "other")
    passive = await open_engine(holder.app, passive=True)
    job, nap = await passive.enqueue("hold"), await passive.submit(Workflow("nap").sleep("nap", 0.001))
    with pytest.raises(TimeoutError):
        await nap.wait(0.1)
    assert (passive.role, holder.starts, (await passive.list_schedules()).items) == ("leader", {}, [])
    assert (await open_engine(passive=True)).role == "follower"

    waiting = asyncio.create_task(nap.wait())
    assert (await open_engine(holder.app)).role == "leader"
    assert ((await waiting).state, passive.role) == ("completed", "follower")
    await until(lambda: job.id in holder.running)


def scheduling(*names):
    app = App(name="shop")
    app.task(name="tick", priority=7)(lambda: None)
    for name in names:
        app.schedule(name, "* * * * * *", "tick")
    return app


async def test_a_followers_schedules_are_stored_and_fire_under_each_leader(open_engine):
    leader = await open_engine()
    older = await open_engine(scheduling("old"), concurrency=0)
    assert (await (await leader.enqueue("tick", queue="q")).get()).options.priority == 7
    await open_engine(scheduling("new"), concurrency=0)
    await leader.close()
    (schedule,) = [each for each in (await older.list_schedules()).items if each.enabled]
    assert schedule.name == "new"
    async with asyncio.timeout(PATIENCE):
        while (await older.get_schedule("new")).last_started_id == schedule.last_started_id:
            await asyncio.sleep(0.05)


async def test_a_followers_retention_applies_under_a_leader_that_has_none(tmp_path):
    async with Engine(tmp_path / "store.db") as leader:
        job = await leader.enqueue("work")
        await job.cancel()
        await leader.list_jobs()
        hub_of(leader).journal.evictor.evict_all()
        async with Engine(tmp_path / "store.db", retention=0.001), asyncio.timeout(PATIENCE):
            with pytest.raises(NotFound):
                while await job.get():
                    await asyncio.sleep(0.05)
        await until(lambda: hub_of(leader).retention._period is None)


async def test_closing_a_follower_ends_its_waits(open_engine):
    await open_engine()
    follower = await open_engine(peers=Peers(patience=1800))
    waiting = asyncio.create_task((await follower.submit(GATED)).wait())
    await follower.stats()
    await follower.close()
    with pytest.raises(Unavailable, match="closed"):
        await waiting


def test_a_lone_engine_does_not_load_aiohttp(tmp_path):
    script = (
        "import sys, callboard.blocking.engine as blocking\n"
        "with blocking.Engine('store.db') as engine: engine.enqueue('work')\n"
        "assert 'aiohttp' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=PATIENCE)
