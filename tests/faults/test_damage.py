"""A damaged store is refused with the cause. It is never opened with less work than it was given."""

import os
import shutil

import apsw
import orjson
import pytest
from callboard import Engine, StoreError, Workflow
from callboard.persistence import admin
from callboard.persistence.open import open_store

from tests.persistence.stores import Leader, contents, job

WORKFLOW = Workflow("w").gate("one").gate("two", after="one").step("work", "unserved", after="two")


async def execute(location, statement):
    """Gives how many rows it changed."""
    if isinstance(location, str):
        import asyncpg

        connection = await asyncpg.connect(location, server_settings={"search_path": "callboard"})
        try:
            return int((await connection.execute(statement)).split()[-1])
        finally:
            await connection.close()
    connection = apsw.Connection(str(location))
    connection.execute(statement)
    changed = connection.changes()
    connection.close()
    return changed


async def stored(location):
    store = await open_store(location)
    try:
        return await contents(store)
    finally:
        await store.close()


async def stock(location, finished=False):
    """One run, whose facts are in three pieces."""
    async with Engine(location) as engine:
        run = await engine.submit(WORKFLOW)
        for gate in ("one", "two"):
            await engine.list_runs()  # A list forces a checkpoint.
            await run.approve(gate)
        if finished:
            await run.cancel()
        await engine.create_schedule("yearly", "0 0 1 1 *", "unserved")
    return run.id


def piece(number):
    return f"id = (SELECT id FROM run_facts ORDER BY id LIMIT 1 OFFSET {number})"


DAMAGE = {
    "the first facts": (f"DELETE FROM run_facts WHERE {piece(0)}", "has lost the facts"),
    "the middle facts": (f"DELETE FROM run_facts WHERE {piece(1)}", "has lost the facts"),
    "the last facts": (f"DELETE FROM run_facts WHERE {piece(2)}", "has lost the facts"),
    "all the facts": ("DELETE FROM run_facts", "has lost the facts"),
    "an unknown fact": (
        f"""UPDATE run_facts SET facts = '[["x",1]]' WHERE {piece(1)}""",
        "the history of run",
    ),
    "facts cut short": (f"""UPDATE run_facts SET facts = '[["dec' WHERE {piece(1)}""", "a row of"),
    "a step's job": ("DELETE FROM jobs", "step 'work' of run .* waits for"),
    "a job's run": ("DELETE FROM runs", "run .* is missing"),
    "a definition": ("DELETE FROM definitions", "definition .* is missing"),
    "a definition's text": ("UPDATE definitions SET graph = '{'", "definition .* cannot be read"),
    "a job's shape": ("UPDATE jobs SET spec = '[]'", "a job cannot be read"),
    "a run's shape": ("UPDATE runs SET spec = '[]'", "run .* cannot be read"),
    "a schedule's shape": ("UPDATE schedules SET schedule = '[]'", "a schedule cannot be read"),
    "a setting's shape": ("UPDATE settings SET value = '[]'", "a setting cannot be read"),
}


async def test_a_damaged_row_is_refused_and_left_as_it_is(location):
    await stock(location)
    tables = ("run_facts", "jobs", "runs", "definitions", "schedules", "settings")
    for table in tables:
        await execute(location, f"CREATE TABLE whole_{table} AS SELECT * FROM {table}")
    for name, (statement, cause) in DAMAGE.items():
        assert await execute(location, statement), name
        before = None if "cut short" in name else await stored(location)
        with pytest.raises(StoreError, match=f"damaged: .*{cause}"):
            await Engine(location).start()
        assert before is None or await stored(location) == before, name
        table = next(word for word in statement.split() if word in tables)
        await execute(location, f"DELETE FROM {table}")
        await execute(location, f"INSERT INTO {table} SELECT * FROM whole_{table}")
    async with Engine(location) as engine:
        assert [job.step for job in (await engine.list_jobs()).items] == ["work"]


@pytest.mark.parametrize("lost", [1, 2])
async def test_a_finished_run_that_has_lost_facts_is_not_shown_as_running(tmp_path, lost):
    run_id = await stock(tmp_path / "store.db", finished=True)
    assert await execute(tmp_path / "store.db", f"DELETE FROM run_facts WHERE {piece(lost)}")
    async with Engine(tmp_path / "store.db") as engine:
        for call in (engine.run(run_id).get, engine.run(run_id).history, engine.run(run_id).retry):
            with pytest.raises(StoreError, match=f"run {run_id} has lost the facts"):
                await call()


def entry(number):
    entries = "SELECT position FROM journal WHERE entry IS NOT NULL ORDER BY 1"
    return f"position = ({entries} LIMIT 1 OFFSET {number})"


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        (f"DELETE FROM journal WHERE {entry(0)}", "has lost an entry"),
        (f"DELETE FROM journal WHERE {entry(1)}", "has lost an entry"),
        (f"UPDATE journal SET entry = '{{' WHERE {entry(1)}", "entry 2 of the journal"),
    ],
    ids=["first lost", "middle lost", "cut short"],
)
async def test_a_damaged_journal_is_refused_and_not_folded_away(location, statement, cause):
    store = await open_store(location)
    leader = await Leader.of(store)
    for number in range(3):
        await leader.commit(orjson.dumps({"jobs": [job(number)]}))
    await store.close()
    if not isinstance(location, str):
        statement = statement.replace("'{'", "CAST('{' AS BLOB)")
    assert await execute(location, statement)
    for _ in range(2):
        with pytest.raises(StoreError, match=cause):
            await Engine(location).start()
    (problem,) = await admin.check(location)
    assert cause in problem


def overwrite_pages(path):
    with path.open("r+b") as file:
        file.seek(2 * 4096)
        file.write(b"\xff" * 8 * 4096)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: path.chmod(0o400), "is read-only"),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "is truncated"),
        (overwrite_pages, "corrupt"),
    ],
    ids=["read-only", "truncated", "overwritten"],
)
async def test_a_harmed_file_is_refused_by_the_engine_and_untouched(tmp_path, harm, cause):
    await stock(tmp_path / "store.db")
    path = shutil.copy(tmp_path / "store.db", tmp_path / "harmed.db")
    harm(path)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=cause):
        await Engine(path).start()
    assert path.read_bytes() == before
