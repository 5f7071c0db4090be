"""Rows that reach the tables before their checkpoint."""

import asyncio
from collections import Counter

import apsw
import orjson
import pytest
from callboard import App, Engine, Workflow
from callboard.actors.leader import hub
from callboard.persistence.journal import checkpoints, dirty_set, encoding, fold, journal
from callboard.persistence.open import open_store
from callboard.persistence.schema import JOBS, RUN_FACTS, RUNS, SETTINGS
from callboard.persistence.sqlite import database
from callboard.persistence.sqlite import rows as sqlite_rows
from callboard.persistence.sqlite.store import memory_store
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


class Watched:
    """A store that counts the rows that it is given for each table, and its partial checkpoints."""

    def __init__(self, real):
        self.real, self.rows, self.partial, self.most_in_a_batch, self._seen = real, Counter(), 0, 0, []

    def __getattr__(self, name):
        return getattr(self.real, name)

    async def commit(self, batch):
        puts, before = batch.ahead, self.rows.total()
        if isinstance(batch.content, Checkpoint):
            puts = batch.content.puts
            self.partial += batch.content.entry is not None
        for table, rows in puts:
            if not any(rows is seen for seen in self._seen):
                self._seen.append(rows)
                self.rows[table] += len(orjson.loads(rows))
        self.most_in_a_batch = max(self.most_in_a_batch, self.rows.total() - before)
        await self.real.commit(batch)


@pytest.fixture
def small_checkpoints(monkeypatch):
    monkeypatch.setattr(journal, "CHECKPOINT_ROWS", 60)
    monkeypatch.setattr(checkpoints, "LIVE_ROWS_PER_BATCH", 10)
    monkeypatch.setattr(dirty_set, "_LEAST_AHEAD", 8)
    monkeypatch.setattr(hub, "TIDY_AFTER", 3600)


def counting_app():
    app = App()

    @app.task
    async def echo(number: int) -> int:
        return number

    return app


@pytest.mark.usefixtures("small_checkpoints")
async def test_a_deep_backlog_is_written_once(location):
    store = Watched(await open_store(location))
    async with Engine(store, counting_app(), concurrency=5) as engine:
        handles = await engine.enqueue_many("echo", [{"number": number} for number in range(600)])
        await handles[-1].wait(30)
    assert store.partial >= 3
    # The last fifth or so is written early, once little enough is left.
    assert 600 <= store.rows[JOBS] <= 750


@pytest.mark.usefixtures("small_checkpoints")
async def test_a_list_sees_a_deep_backlog_that_no_one_batch_encodes(location):
    store = Watched(await open_store(location))
    async with Engine(store) as engine:
        await engine.enqueue_many("echo", [None] * 300)
        assert (await engine.list_jobs(include_total=True)).total == 300
    assert store.most_in_a_batch <= 20


@pytest.mark.usefixtures("small_checkpoints")
async def test_a_crash_after_partial_checkpoints_loses_and_repeats_no_fact(location):
    child = Workflow("child").step("inner", "echo")
    workflow = Workflow("w").gate("go").sub_workflow("below", child, after="go", payload={"number": 7})
    store = Watched(await open_store(location))
    async with Engine(store, counting_app()) as engine:
        await engine.enqueue_many("unserved", [None] * 2000)
        runs = [await engine.submit(workflow) for _ in range(60)]
        for run in runs[:40]:
            await run.approve("go")
            await run.wait(30)
        histories = [await run.history() for run in runs]
        assert store.partial and await store.select(Query(RUNS))
        assert len(await store.select(Query(JOBS))) <= 40
        await store.close()  # From here on it can write nothing, as if it had died.
    async with Engine(location, counting_app()) as engine:
        assert [await engine.run(run.id).history() for run in runs] == histories
        for run in runs[40:]:
            await engine.run(run.id).approve("go")
        assert {(await engine.run(run.id).wait(30)).state for run in runs} == {"completed"}
        assert (await engine.stats()).jobs == {"completed": 60, "pending": 2000}


@pytest.mark.usefixtures("small_checkpoints")
@pytest.mark.parametrize("filled_by", ["callers", "results"])
async def test_the_journal_fills_no_faster_than_a_deep_backlog_leaves_it(monkeypatch, filled_by):
    monkeypatch.setattr(checkpoints, "JOURNAL_BYTES", 480_000)
    monkeypatch.setattr(encoding, "PART_BYTES", 640_000)
    store, app = Watched(memory_store()), App()

    @app.task
    async def large() -> str:
        return "x" * 10_000

    async with Engine(store, app, concurrency=20) as engine:
        for _ in range(60 if filled_by == "callers" else 25):
            await engine.enqueue_many("unserved", [None] * 50)
        if filled_by == "results":
            for job in await engine.enqueue_many(large, [None] * 50):
                await job.wait(30)
    assert store.rows[JOBS] >= 1300
    assert store.most_in_a_batch <= 100


async def test_recovery_reads_a_long_journal_in_stretches_and_lets_the_loop_run(location, monkeypatch):
    monkeypatch.setattr(hub, "TIDY_AFTER", 3600)
    monkeypatch.setattr(fold, "_STRETCH_BYTES", 5000)
    store = await open_store(location)
    async with Engine(store) as engine:
        jobs = [job for _ in range(10) for job in await engine.enqueue_many("echo", [None] * 20)]
        for job in jobs[::10]:
            await job.cancel()
        before = [await job.get() for job in jobs]
        await store.close()

    bytes_by_turn, real = Counter(), fold.entry_text
    turn = [0]

    def entry_text(stored):
        bytes_by_turn[turn[0]] += len(text := real(stored))
        asyncio.get_running_loop().call_soon(turn.__setitem__, 0, turn[0] + 1)
        return text

    monkeypatch.setattr(fold, "entry_text", entry_text)
    async with Engine(location) as engine:
        assert [await engine.job(job.id).get() for job in jobs] == before
    assert max(bytes_by_turn.values()) < 15_000 < bytes_by_turn.total() / 3


async def test_a_store_that_cannot_put_ahead_leaves_it_all_to_the_checkpoint(tmp_path, opened, monkeypatch):
    store, tries = await opened(tmp_path / "store.db"), []
    epoch = await store.try_lead()

    def refuse(error):
        tries.append(error)
        raise error

    async def commit_three(first_number, value):
        ahead = (put(value),)
        for number in range(first_number, first_number + 3):
            await store.commit(Batch(epoch, number, b"{}", ahead))
            await store._write(int)
        return ahead

    with monkeypatch.context() as patch:
        patch.setattr(database, "_ahead_view", lambda: refuse(apsw.FullError()))
        await store.commit(Batch(epoch, 4, Checkpoint(await commit_three(1, "first"))))
    assert (len(tries), await store.select(Query(SETTINGS))) == (1, [["key", ["first"]]])
    await commit_three(5, "second")
    assert await store.select(Query(SETTINGS)) == [["key", ["second"]]]


@pytest.mark.usefixtures("small_checkpoints")
async def test_a_new_leader_puts_only_what_no_checkpoint_stored_and_each_row_once(location):
    workflow = Workflow("w").step("a", "echo", payload={"number": 1}).step("b", "unserved", after="a")
    store = Watched(await open_store(location))
    async with Engine(store, counting_app(), concurrency=5) as engine:
        await engine.enqueue_many("unserved", [None] * 2000)
        live = await engine.submit(workflow)
        for _ in range(20):
            for job in await engine.enqueue_many("echo", [{"number": 1}] * 20):
                await job.wait(30)
        history, stats = await live.history(), await engine.stats()
        assert store.partial >= 5
        await store.close()  # From here on it can write nothing, as if it had died.
    store = Watched(await open_store(location))
    async with Engine(store, passive=True) as engine:
        assert 2001 <= store.rows[JOBS] <= 2001 + 60
        assert (store.rows[RUNS], store.rows[RUN_FACTS]) == (1, 1)
        assert (await engine.run(live.id).history(), await engine.stats()) == (history, stats)


@pytest.mark.usefixtures("small_checkpoints")
async def test_a_deletion_sees_a_deep_backlog_that_no_one_turn_encodes(location, monkeypatch):
    sizes, real = [], dirty_set.table_puts
    monkeypatch.setattr(dirty_set, "table_puts", lambda *given: sizes.append(len(given[1])) or real(*given))
    async with Engine(location) as engine:
        jobs = await engine.enqueue_many("echo", [None] * 300)
        gone = engine._leader.hub.journal.delete(Query(JOBS, [("id", "=", jobs[-1].id)]))
        await asyncio.gather(gone, jobs[0].cancel(), jobs[200].cancel())
        assert max(sizes) <= 20
        assert (await engine.stats()).jobs == {"pending": 297, "cancelled": 2}
    async with Engine(location) as engine:
        cancelled = await engine.list_jobs(state="cancelled", oldest_first=True)
        assert [job.id for job in cancelled.items] == [jobs[0].id, jobs[200].id]
