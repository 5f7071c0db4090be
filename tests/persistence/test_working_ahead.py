"""Rows that reach the tables before their checkpoint."""

import orjson
import pytest
from callboard import App, Engine
from callboard.persistence import sqlite_rows
from callboard.persistence.schema import JOBS, SETTINGS
from callboard.persistence.sqlite import memory_store
from callboard.persistence.store import Batch, Checkpoint, Query


def put(value):
    return SETTINGS, orjson.dumps([["key", [value]]])


@pytest.fixture
async def store():
    store = memory_store()
    await store.try_lead()
    return store


async def test_a_checkpoint_skips_what_was_put_ahead_and_keeps_the_order(store, monkeypatch):
    first, second, third = put(1), put(2), put(3)
    await store.commit(Batch(1, 1, b"{}", (first,)))
    await store.commit(Batch(1, 2, b"{}", (first, second)))
    assert await store.select(Query(SETTINGS)) == [["key", [2]]]

    applied, real = [], sqlite_rows.put
    monkeypatch.setattr(sqlite_rows, "put", lambda *given: applied.append(given[2]) or real(*given))
    await store.commit(Batch(1, 3, Checkpoint([first, second, third])))
    assert applied == [third[1]]
    assert await store.select(Query(SETTINGS)) == [["key", [3]]]


async def test_nothing_is_put_ahead_for_a_batch_that_did_not_commit(store):
    ahead = put(1)
    store._writer.work_ahead(Batch(1, 1, b"{}", (ahead,)))
    assert await store.select(Query(SETTINGS)) == []
    await store.commit(Batch(1, 1, Checkpoint([ahead])))
    assert await store.select(Query(SETTINGS)) == [["key", [1]]]


async def test_a_crash_between_working_ahead_and_the_checkpoint_loses_nothing():
    app, store = App(), memory_store()

    @app.task
    async def double(number: int) -> int:
        return 2 * number

    async with Engine(store, app, concurrency=0) as engine:
        handles = await engine.enqueue_many(double, [{"number": number} for number in range(1000)])
        assert 0 < len(await store.select(Query(JOBS))) < 1000
        await store.close()  # From here on it can write nothing, as if it had died.
    async with Engine(store, app) as engine:
        views = [await engine.job(handle.id).wait(30) for handle in handles]
        assert [view.result for view in views] == list(range(0, 2000, 2))
        assert (await engine.stats()).jobs == {"completed": 1000}
