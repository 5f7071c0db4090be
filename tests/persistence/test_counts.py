"""The stored counts, and the leader's copy of them, always equal a count of the rows."""

import asyncio
import random
from collections import Counter
from contextlib import closing

import apsw
import pytest
from callboard import App, Engine, Workflow
from callboard.persistence import admin
from callboard.persistence.journal import journal
from callboard.persistence.open import open_store
from callboard.persistence.schema import COUNTS, DEAD_LETTERS, JOBS, RUNS
from callboard.persistence.store import Checkpoint, Query

from tests.persistence.stores import Leader, job, puts, row


async def stored(store):
    rows = COUNTS.records(await store.select(Query(COUNTS, [("number", "!=", 0)])))
    return {(each.kind, each.tenant, each.state, each.detail): (each.number, each.total) for each in rows}


async def recounted(store):
    found = {}
    for table, detail, total in ((JOBS, "queue", "retries"), (RUNS, "status", "gates")):
        for *key, number, summed in await store.count(Query(table), ["tenant", "state", detail], total):
            found[table.name, *key] = (number, summed)
    for tenant, number in await store.count(Query(DEAD_LETTERS), ["tenant"]):
        found["dead_letters", tenant, "", ""] = (number, 0)
    return found


async def test_counts_follow_puts_repeats_deletions_and_a_copy(location, opened, new_location):
    leader, dice = await Leader.of(await opened(location)), random.Random(3)
    names = ["a", "a b", "b", "1 a", "é"]  # Some pairs of them would run together into the same text.
    for _ in range(12):
        numbers, pick = dice.sample(range(80), 25), dice.choice
        jobs = [
            job(n, tenant=pick(names), queue=pick(names), state=pick("xyz"), retries=pick((0, 0, 3)))
            for n in numbers
        ]
        runs = [
            row(RUNS, str(n), tenant=pick(names), state=pick("xy"), status=pick("uv"), gates=pick((None, 2)))
            for n in numbers
        ]
        letters = [row(DEAD_LETTERS, n, tenant=pick(names)) for n in numbers]
        changes = [puts(*each).puts[0] for each in ((JOBS, jobs), (RUNS, runs), (DEAD_LETTERS, letters))]
        doomed = [Query(table, [("tenant", "=", pick(names))]) for table in (JOBS, RUNS, DEAD_LETTERS)]
        batch = leader.batch(Checkpoint(changes, dice.sample(doomed, pick((0, 2)))))
        await leader.store.commit(batch)
        await leader.store.commit(batch)
        assert await stored(leader.store) == await recounted(leader.store) != {}
    counts = await stored(leader.store)
    await leader.store.close()
    other = new_location("sqlite" if "?" in location else "postgres")
    await admin.copy(location, other)
    assert await stored(await opened(other)) == counts
    assert await admin.check(other) == []


async def test_a_check_finds_a_wrong_count(location, opened):
    leader = await Leader.of(await opened(location))
    await leader.put(JOBS, [job(1), job(2)])
    assert await admin.check(location) == []
    if "?" in location:
        async with leader.store._writer.use(30) as connection:
            await connection.execute("UPDATE counts SET number = 3")
    else:
        with closing(apsw.Connection(location)) as connection:
            connection.execute("UPDATE counts SET number = 3")
    assert await admin.check(location) == ["the stored counts of table jobs do not match its rows"]


def shop():
    app = App()

    @app.task(max_retries=1, retry_delay=0)
    async def work(fail: bool = False) -> None:
        if fail:
            raise RuntimeError("no")

    return app


@pytest.mark.parametrize("checkpoint_rows", [3, 2048])
async def test_stats_need_no_checkpoint_and_survive_a_crash_and_deletions(
    location, checkpoint_rows, monkeypatch
):
    monkeypatch.setattr(journal, "CHECKPOINT_ROWS", checkpoint_rows)
    store = await open_store(location)
    async with Engine(store, shop()) as engine:
        await engine.enqueue_many("unserved", [None] * 5)
        jobs = await engine.enqueue_many("work", [{"fail": n < 2} for n in range(7)])
        await asyncio.gather(*(each.wait(30) for each in jobs))
        runs = [await engine.submit(Workflow("w").gate("a").gate("b")) for _ in range(3)]
        await runs[0].cancel()
        await runs[1].approve("a")
        with monkeypatch.context() as patch:
            for name in ("select", "count", "commit"):
                patch.setattr(store, name, None)
            before = await engine.stats()
        assert before.jobs == {"pending": 5, "completed": 5, "failed": 2}
        assert Counter(before.runs) == Counter([(await run.get()).state for run in runs])
        assert (before.retries, before.dead_letters) == (2, 2)
        with monkeypatch.context() as patch:
            patch.setattr(store, "count", None)
            pages = [
                await engine.list_jobs(include_total=True),
                await engine.list_jobs(state="failed", include_total=True),
                await engine.list_jobs(state="failed", queue="other", include_total=True),
                await engine.list_runs(state="cancelled", include_total=True),
                await engine.list_dead_letters(include_total=True),
            ]
        assert [page.total for page in pages] == [12, 2, 0, 1, 2]
        assert (await engine.list_jobs(task="unserved", include_total=True)).total == 5
        await engine.enqueue("unserved")  # The lists emptied the journal, which the crash needs.
        before = await engine.stats()
        await store.close()  # From here on it can write nothing, as if it had died.
    async with Engine(location, shop()) as engine:
        assert await engine.stats() == before
        leader = engine._leader.hub.journal
        assert leader.counts.of("default").gates == 3
        failed = [each.id for each in jobs[:2]]
        gone = leader.delete(
            Query(JOBS, [("id", "in", failed)]), Query(DEAD_LETTERS, [("job_id", "in", failed)])
        )
        await asyncio.gather(gone, *(engine.enqueue("unserved") for _ in range(4)))
        after = await engine.stats()
        assert (after.jobs, after.retries, after.dead_letters) == ({"pending": 10, "completed": 5}, 0, 0)
    assert await admin.check(location) == []
