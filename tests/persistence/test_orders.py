"""Queries in the order of an index, and those that find the few rows which a leader must load."""

import asyncio
import random
import threading

import apsw
import pytest
from callboard.persistence.postgres import rows as postgres_rows
from callboard.persistence.schema import JOBS, RECEIPTS, RUNS
from callboard.persistence.sqlite import rows as sqlite_rows
from callboard.persistence.store import Query

from tests.persistence.stores import Leader, job, row

LANES = ["", "a", "a ", "ab", "b", "é", "\U0001f600"]
PLACES = sorted(f"{lane}\x1f{n}\x1f" for lane in LANES for n in range(3))


@pytest.fixture
async def leader(location, opened):
    return await Leader.of(await opened(location))


async def test_jobs_are_paged_by_place_and_lanes_are_hopped(leader):
    shuffled = random.Random(1).sample([*PLACES, None, None], len(PLACES) + 2)
    await leader.put(JOBS, [job(n, place=place) for n, place in enumerate(shuffled)])

    async def places(*where, **options):
        query = Query(JOBS, where, columns=["place"], order_by="place", **options)
        return [place for (place,) in await leader.store.select(query)]

    assert await places() == PLACES
    assert await places(descending=True, limit=2) == PLACES[:-3:-1]
    assert await places(("place", ">", PLACES[3]), ("place", "<", PLACES[9]), limit=4) == PLACES[4:8]
    assert await places(after=[PLACES[-3]]) == PLACES[-2:]
    assert await places(first_of_each="\x1f") == PLACES[::3]
    assert await places(first_of_each="\x1f", limit=2) == PLACES[:6:3]
    middle = ("place", ">", PLACES[3]), ("place", "<", PLACES[12])
    assert await places(*middle, first_of_each="\x1f") == [PLACES[4], PLACES[6], PLACES[9]]
    assert await places(first_of_each="#") == PLACES
    with pytest.raises(ValueError, match="no index in order of 'task'"):
        await leader.store.select(Query(JOBS, order_by="task"))


async def test_runs_that_wake_together_are_paged_by_id(leader):
    times = {"e": 1.5, "b": 2.0, "c": 2.0, "d": 2.0, "a": 1e18, "f": None}
    await leader.put(RUNS, [row(RUNS, id, wake_at=at) for id, at in times.items()])
    found, after = [], None
    while page := await leader.store.select(
        Query(RUNS, limit=2, columns=["wake_at", "id"], order_by="wake_at", after=after)
    ):
        found, after = found + page, page[-1]
    assert found == [[at, id] for id, at in times.items() if at]


UNPLACED = [("ended_at", "null", None), ("place", "null", None), ("id", ">", "")]
AWAKE = [("ended_at", "null", None), ("wake_at", "null", None), ("id", ">", "")]
GATED = [("tenant", "=", "t"), ("gates", "not null", None), ("id", "<", "z")]
BY_INDEX = {
    "jobs_by_place": [
        Query(JOBS, [("place", ">", "a"), ("place", "<", "b")], limit=500, order_by="place"),
        Query(JOBS, limit=500, order_by="place", first_of_each=" "),
    ],
    "runs_by_wake_at": [
        Query(RUNS, [("wake_at", "<=", 9.0)], limit=500, order_by="wake_at", after=[1.0, ""])
    ],
    "jobs_in_memory": [Query(JOBS, UNPLACED, limit=500)],
    "runs_in_memory": [Query(RUNS, AWAKE, limit=500)],
    "runs_at_gates": [Query(RUNS, GATED, descending=True, limit=50)],
}


async def test_each_is_planned_through_its_index_whatever_the_statistics_say(leader, location, monkeypatch):
    await leader.put(JOBS, [job(n) for n in range(3000)])
    await leader.put(RUNS, [row(RUNS, f"{n:04}", tenant="t", gates=1) for n in range(3000)])

    async def explain_postgres(connection, query):
        statement = postgres_rows._Statement(query)
        return await connection.fetch(f"EXPLAIN {statement.chosen('t.id')}", *statement.parameters)

    def explain_sqlite(connection: apsw.Connection, lines, parameters):
        return connection.execute(f"EXPLAIN QUERY PLAN {lines}", parameters).fetchall()

    if "?schema=" in location:  # The statistics will say that no row has a place, and every run a gate.
        async with leader.store._writer.use(30) as connection:
            await connection.execute("ANALYZE jobs, runs")
    await leader.put(JOBS, [job(n, place=f"a {n}") for n in range(3000)])
    await leader.put(RUNS, [row(RUNS, f"{n:04}", wake_at=2.0) for n in range(3000)])
    monkeypatch.setattr(postgres_rows, "select", explain_postgres)
    monkeypatch.setattr(sqlite_rows, "_fetch", explain_sqlite)
    for index, queries in BY_INDEX.items():
        for query in queries:
            plan = str(await leader.store.select(query))
            assert index in plan and "Seq Scan" not in plan and "SCAN t" not in plan, plan


async def test_a_look_up_does_not_wait_for_a_list(leader, monkeypatch):
    await leader.put(RECEIPTS, [row(RECEIPTS, "key", reply=[1])])
    a_list, in_thread, on_loop = (
        Query(JOBS, [("tenant", "=", "t")], limit=9),
        threading.Event(),
        asyncio.Event(),
    )
    real_sqlite, real_postgres = sqlite_rows.select, postgres_rows.select

    def slow_sqlite(connection, query):
        assert query is not a_list or in_thread.wait(30)
        return real_sqlite(connection, query)

    async def slow_postgres(connection, query):
        assert query is not a_list or await on_loop.wait()
        return await real_postgres(connection, query)

    monkeypatch.setattr(sqlite_rows, "select", slow_sqlite)
    monkeypatch.setattr(postgres_rows, "select", slow_postgres)
    lists = [asyncio.create_task(leader.store.select(a_list)) for _ in range(8)]
    await asyncio.sleep(0)
    try:
        async with asyncio.timeout(10):
            key = Query(RECEIPTS, [("id", "in", ["key"])], columns=["reply"])
            assert await leader.store.select(key) == [[[1]]]
            for query in (*BY_INDEX["jobs_by_place"], *BY_INDEX["runs_by_wake_at"]):
                assert await leader.store.select(query) == []
        assert not any(each.done() for each in lists)
    finally:
        in_thread.set()
        on_loop.set()
        await asyncio.gather(*lists)
