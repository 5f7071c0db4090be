"""An old and a newer release of one app, side by side."""

import asyncio
import itertools
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import datetime
from pathlib import Path

import anyio
import pytest
from callboard import App, Engine
from callboard.cluster import membership

from tests.api.cluster.release_node import shop
from tests.api.cluster.rig import PATIENCE, everything, hub_of, never_stand_for_election, until
from tests.persistence.formats import sample
from tests.persistence.formats.test_samples import unpacked
from tests.transport.rpc.rig import rig, unstarted  # noqa: F401

IN_FORCE = {
    release: (dict.fromkeys(["tick", "shared", f"{release} only"], release), len(release))
    for release in ("old", "newer")
}


async def in_force(engine):
    schedules = (await engine.list_schedules()).items
    (ship,) = [task for task in await engine.list_tasks() if task.name == "ship"]
    awake = {each.name: each.payload["release"] for each in schedules if not each.dormant}
    return awake, dict(ship.options)["priority"]


async def comes_into_force(engine, release):
    with anyio.fail_after(PATIENCE):
        while await in_force(engine) != IN_FORCE[release]:
            await asyncio.sleep(0.02)


class Orders:
    """Keeps callers busy. While `carrier` is set they give an argument that only the newer release reads."""

    def __init__(self, engine):
        self.engine, self.carrier, self.stopped = engine, None, False
        self.with_carrier, self.done = 0, {None: 0, "express": 0}

    async def keep_coming(self):
        while not self.stopped:
            carrier = self.carrier
            self.with_carrier += bool(carrier)
            job = await self.engine.enqueue("ship", {"order": 1} | ({"carrier": carrier} if carrier else {}))
            assert (await job.wait(PATIENCE)).result == (carrier or "dropped")
            self.with_carrier -= bool(carrier)
            self.done[carrier] += 1

    async def some_more(self):
        enough = self.done[self.carrier] + 30
        await until(lambda: self.done[self.carrier] >= enough)

    async def stop_naming_carriers(self):
        self.carrier = None
        await until(lambda: not self.with_carrier)


@asynccontextmanager
async def process(store, release, concurrency):
    script = Path(__file__).with_name("release_node.py")
    child = await asyncio.create_subprocess_exec(
        sys.executable, script, str(store), release, str(concurrency), stdout=asyncio.subprocess.PIPE
    )
    try:
        assert await child.stdout.readline(), "it did not start"
        yield child
    finally:
        if child.returncode is None:
            child.kill()
        await child.wait()


# The first process leads. A "web" one runs no handlers.
WALKS = {
    "old leader dies": "start old1, start newer1, start old2, kill old1, kill newer1,"
    " start newer2, stop old2",
    "newer leader dies": "start old1, start newer1, stop old1, start old2, start newer-web, kill newer1,"
    " stop newer-web",
}


@pytest.mark.parametrize("walk", WALKS)
async def test_releases_overlap_under_load_and_nothing_is_lost(store, walk):
    live, ids, paused = {}, {}, set()
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(Engine(store, shop("never counts"), passive=True))
        orders = Orders(engine)
        callers = await stack.enter_async_context(asyncio.TaskGroup())
        busy = [callers.create_task(orders.keep_coming()) for _ in range(8)]
        for move, name in map(str.split, WALKS[walk].split(",")):
            if move == "start":
                release, concurrency = "old" if "old" in name else "newer", 0 if "web" in name else 4
                live[name] = await stack.enter_async_context(process(store, release, concurrency))
            else:
                leaving = live.pop(name)
                if not any(each.startswith("newer") and "web" not in each for each in live):
                    await orders.stop_naming_carriers()
                leaving.kill() if move == "kill" else leaving.terminate()
                assert await leaving.wait() == (-9 if move == "kill" else 0)
            newest = "newer" if any(each.startswith("newer") for each in live) else "old"
            if name.startswith("newer") and newest == "old":
                await comes_into_force(engine, "old")
            assert await in_force(engine) == IN_FORCE[newest], f"after {move} {name}"
            if any(each.startswith("newer") and "web" not in each for each in live):
                orders.carrier = "express"
            await orders.some_more()

            schedules = (await engine.list_schedules()).items
            ids = {each.name: each.id for each in schedules} | ids
            assert {each.name: each.id for each in schedules} == ids
            assert {each.name for each in schedules if each.paused} == paused
            for name in {"shared", f"{newest} only"} - paused:
                await engine.pause_schedule(name)
                paused.add(name)
        orders.stopped = True
        await asyncio.gather(*busy)  # While a process that runs their jobs is still alive.

        ticks = await everything(engine.list_jobs, task="tick", oldest_first=True)
        due = [datetime.fromisoformat(job.metadata["cron_due_at"]).timestamp() for job in ticks]
        assert len(due) >= 2
        for job, (this, following) in zip(ticks, itertools.pairwise(due), strict=False):
            # One firing stands for all that were missed while nobody led.
            assert this < following <= int(job.created_at.timestamp()) + 1


async def test_an_old_process_that_takes_over_changes_nothing_even_for_a_moment(store, caplog):
    leader = Engine(store, shop("old"))
    await leader.start()
    async with Engine(store, shop("old")) as old, Engine(store, shop("newer"), concurrency=0) as newer:
        caplog.clear()
        never_stand_for_election(newer)
        await leader.close()
        assert await in_force(old) == IN_FORCE["newer"]
        assert (old.role, "dormant" in caplog.text) == ("leader", False)


async def test_a_follower_that_was_taken_for_gone_joins_again(store, monkeypatch):
    monkeypatch.setattr(membership, "_RENEW_EVERY", 0.01)
    async with Engine(store, shop("old")) as old, Engine(store, shop("newer"), concurrency=0):
        known = hub_of(old).releases
        known.leave(*known._silences)
        assert len(known.live) == 1
        await comes_into_force(old, "newer")


async def test_remote_workers_count_as_live_and_outlast_their_server(rig):  # noqa: F811
    await rig.worker(shop("old"))
    await rig.stop()
    await rig.start(app=shop("old"))
    newer = await rig.worker(shop("newer"))
    # No engine has brought the newer schedules yet.
    assert await in_force(rig.engine) == (IN_FORCE["old"][0], IN_FORCE["newer"][1])
    for release in ("newer", "old"):
        await rig.stop()
        await rig.start(app=shop(release))
    await rig.worker(shop("old"))
    client = await rig.client()
    assert await in_force(client) == IN_FORCE["newer"]
    assert (await client.get_schedule("old only")).dormant
    await newer.close()
    assert await in_force(client) == IN_FORCE["old"]


async def test_a_schedule_from_before_releases_were_stored_goes_dormant_and_wakes(tmp_path):
    store, seen = await unpacked(2, tmp_path), []
    for app in (None, App("shop"), sample.shop([])):
        async with Engine(store, app, concurrency=0, passive=app is None) as engine:
            seen.append(await engine.get_schedule("daily"))
    assert [(each.id, each.dormant) for each in seen] == [(seen[0].id, each) for each in (False, True, False)]
    assert seen[1].last_started_id is None
