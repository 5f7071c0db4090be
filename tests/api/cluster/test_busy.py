"""A process that is alive keeps its jobs. A stopped process stands in for one whose GIL is held."""

import asyncio
import signal
from pathlib import Path

import pytest
from callboard import Engine

from tests.api.cluster.rig import PATIENCE, endings, hub_of, until
from tests.serving import CREDENTIALS

LEASE = 0.5
END_MARKS = (
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
    " WHERE application_name LIKE 'callboard engine-%' AND datname = current_database()"
)


async def holding(nodes, engine, **peers):
    await nodes.start("a", peers=peers)
    job = await engine.enqueue("hold", queue="a")
    await nodes.first("holding")
    return job.id


async def outlasts_its_lease(engine, id):
    with pytest.raises(TimeoutError):
        await engine.job(id).wait(3 * LEASE)
    return endings(await engine.job(id).get()) == [None]


@pytest.fixture
def elsewhere(monkeypatch):
    """The leader can tell nothing from a pid, as if every follower were on another machine."""
    monkeypatch.setattr("callboard.cluster.liveness._birth", lambda pid: None)


async def test_a_silent_follower_keeps_its_job_through_a_change_of_leader(nodes, store, elsewhere):
    nodes.store = str(store)
    async with Engine(store) as first:
        id = await holding(nodes, first, lease=LEASE)
        nodes.signal("a", signal.SIGSTOP)
        async with Engine(store) as second:
            await first.close()
            assert await outlasts_its_lease(second, id)
            nodes.signal("a", signal.SIGCONT)
            nodes.release()
            assert endings(await second.job(id).wait(PATIENCE)) == ["completed"]
    assert len(nodes.notes("holding")) == 1


async def test_its_line_alone_keeps_it_and_the_lines_end_frees_it(nodes, postgres, postgres_url, elsewhere):
    """There is no mark in the database, as behind a pooler."""
    nodes.store = postgres_url
    async with Engine(postgres_url) as leader:
        id = await holding(nodes, leader, lease=LEASE)
        nodes.signal("a", signal.SIGSTOP)
        assert postgres.sql(END_MARKS, postgres_url) == "t"
        assert await outlasts_its_lease(leader, id)
        hub_of(leader).leases.extend(hub_of(leader).jobs[id], 3600)
        nodes.signal("a", signal.SIGKILL)
        assert endings(await leader.service.wait_job(id, PATIENCE, while_state="running")) == ["lost"]


async def test_a_server_is_preferred_as_leader(store, serve):
    async with Engine(store) as first, Engine(store) as second:
        node = await asyncio.to_thread(serve, "--db", store, *CREDENTIALS)
        if isinstance(store, Path):  # A SQLite leader leads until it closes.
            await until(lambda: second._election._follower.has_heir)
            await first.close()
        job = await second.enqueue("work")
        await until(lambda: second.role == "follower" and first.role != "leader")
        assert node.call("GET", f"/api/v1/jobs/{job.id}")[0] == 200
        assert (second.role, first.role == "leader") == ("follower", False)
