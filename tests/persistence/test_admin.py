import asyncio
import os
from contextlib import closing
from pathlib import Path

import apsw
import pytest
from callboard.persistence import admin
from callboard.persistence.schema import DEAD_LETTERS, DEFINITIONS, JOBS, RUNS, SETTINGS
from callboard.persistence.store import Checkpoint, Query
from callboard.workflow.errors import StoreError

from tests.persistence.stores import Leader, contents, job, puts, row


@pytest.fixture
async def leader(location, opened):
    """Of a store in its third epoch, with live work in both its tables and its journal."""
    store = await opened(location)
    await store.try_lead()
    await store.try_lead()
    leader = await Leader.of(store)
    await leader.put(JOBS, [job(n, spec=["é" * 2000, 1e16, 2**63 - 1], created_at=n / 7) for n in range(600)])
    await leader.put(RUNS, [row(RUNS, "r", state="running", definition="d")])
    await leader.put(DEFINITIONS, [["d", "{}"]])
    await leader.put(DEAD_LETTERS, [row(DEAD_LETTERS, 7, error="boom")])
    await leader.commit(b'{"jobs":[]}')
    await leader.commit(b'{"runs":[]}')
    return leader


def tamper(location, request, statement):
    if "?schema=" in location:
        url, schema = location.split("?schema=")
        request.getfixturevalue("postgres").sql(f"SET search_path = {schema}; {statement}", url)
    else:
        with closing(apsw.Connection(location)) as connection:
            connection.execute(statement)


async def test_a_copy_there_and_back_keeps_everything_and_reuses_no_epoch(
    leader, location, new_location, opened
):
    expected = await contents(leader.store)
    await leader.store.close()
    kinds = ["sqlite", "postgres"] if "?" in location else ["postgres", "sqlite"]
    there, back = map(new_location, kinds)
    await admin.copy(location, there)
    await admin.copy(there, back)
    assert await admin.check(back) == []
    successor = await Leader.of(await opened(back))
    assert successor.epoch > leader.epoch
    assert repr(await contents(successor.store)) == repr(expected)
    await successor.commit(b"next")
    assert await successor.store.read_journal() == [*expected["journal"], b"next"]


async def test_a_copy_refuses_a_source_in_use_and_a_target_in_use_or_not_empty(
    leader, location, new_location, opened
):
    expected = await contents(leader.store)
    other = new_location("sqlite")
    with pytest.raises(StoreError, match="source is in use"):
        await admin.copy(location, other)
    with pytest.raises(StoreError, match="no store"):
        await admin.copy(other, location)
    assert not os.path.exists(other)
    await opened(other)
    with pytest.raises(StoreError, match="target is in use"):
        await admin.copy(other, location)
    await leader.store.close()
    with pytest.raises(StoreError, match="not empty"):
        await admin.copy(other, location)
    with pytest.raises(StoreError, match="is the source"):
        await admin.copy(location, location)
    assert await contents(await opened(location)) == expected


async def test_a_copy_that_fails_part_way_leaves_the_target_empty(
    leader, location, new_location, opened, request
):
    await leader.store.close()
    tamper(location, request, "DROP TABLE settings")
    target = new_location("sqlite" if "?" in location else "postgres")
    with pytest.raises(StoreError, match="settings"):
        await admin.copy(location, target)
    assert not any((await contents(await opened(target))).values())


async def test_a_backup_is_one_instant_of_a_store_that_is_being_written(leader, location, tmp_path, opened):
    async def write():
        while True:
            turn = leader.number
            await leader.commit(
                Checkpoint([*puts(JOBS, [job(0, retries=turn)]).puts, *puts(SETTINGS, [["turn", turn]]).puts])
            )
            written.set()

    written = asyncio.Event()
    target = tmp_path / "backups/today.db"
    target.parent.mkdir()
    writing = asyncio.create_task(write())
    await written.wait()
    await admin.backup(location, target)
    assert not writing.done()
    writing.cancel()
    assert list(target.parent.iterdir()) == [target]
    assert target.stat().st_mode & 0o777 == 0o600
    assert await admin.check(target) == []
    restored = (await Leader.of(await opened(target))).store
    jobs = await restored.select(Query(JOBS, columns=["retries"]))
    assert len(jobs) == 600
    assert await restored.select(Query(SETTINGS, columns=["value"])) == jobs[:1]


async def test_a_backup_holds_the_journal_and_replaces_nothing(leader, location, tmp_path, opened):
    target = tmp_path / "today.db"
    await admin.backup(location, target)
    with pytest.raises(StoreError, match="already exists"):
        await admin.backup(location, target)
    with pytest.raises(StoreError, match="cannot write"):
        await admin.backup(location, tmp_path / "missing/today.db")
    assert await contents(await opened(target)) == await contents(leader.store)


async def test_check_names_each_problem(leader, location, request):
    assert await admin.check(location) == []
    await leader.delete(Query(DEFINITIONS))
    await leader.commit(b'{"jobs":')
    assert await admin.check(location) == [
        "entry 1 of the journal is not JSON",
        "run r has lost its definition",
    ]
    tamper(location, request, "UPDATE jobs SET spec = '[1,'")
    assert "table jobs holds a value that is not JSON" in await admin.check(location)
    tamper(location, request, "DROP INDEX jobs_grouped")
    assert await admin.check(location) == ["index jobs_grouped is missing"]


async def test_check_finds_damage_deep_in_a_file_and_creates_nothing(new_location, opened):
    path = Path(new_location("sqlite"))
    assert await admin.check(path) == [f"there is no store at {path}"]
    assert not path.exists()
    leader = await Leader.of(await opened(path))
    await leader.put(JOBS, [job(n, spec="x" * 3000) for n in range(1500)])
    await leader.store.close()
    with open(path, "r+b") as file:
        file.seek(700 * 4096)
        file.write(b"\xff" * 4096)
    assert "corrupt" in (await admin.check(path))[0]
