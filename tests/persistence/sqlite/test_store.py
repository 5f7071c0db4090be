import asyncio
import os
import resource
import stat
import threading
from contextlib import closing

import apsw
import pytest
from callboard.persistence.open import open_store
from callboard.persistence.schema import DEFINITIONS, JOBS, RECEIPTS, RUN_FACTS, RUNS
from callboard.persistence.sqlite import rows as sqlite_rows
from callboard.persistence.sqlite.store import memory_store
from callboard.persistence.store import Deposed, Query, StoreUnavailable
from callboard.workflow.errors import StoreError

from tests.persistence.stores import Leader, hear, job, process, puts, row, take_over


@pytest.fixture
def path(tmp_path):
    return tmp_path / "shop.db"


def execute(path, statements):
    with closing(apsw.Connection(str(path))) as connection:
        connection.execute(statements).fetchall()


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def foreign(path, mode):
    path.unlink()
    execute(path, f"PRAGMA journal_mode = {mode}; CREATE TABLE theirs (x)")


SPOILED = {
    "text": (lambda path: path.write_text("name,price\n" * 100), "not a SQLite database"),
    "one byte": (lambda path: path.write_text("\n"), "not a SQLite database"),
    "foreign": (lambda path: foreign(path, "DELETE"), "another program's"),
    "foreign with a log": (lambda path: foreign(path, "WAL"), "another program's"),
    "directory": (lambda path: (path.unlink(), path.mkdir()), "is a directory"),
    "pipe": (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
    "read-only": (lambda path: path.chmod(0o400), "read-only"),
    "cut in its header": (lambda path: os.truncate(path, 50), "truncated"),
    "cut by a byte": (lambda path: os.truncate(path, path.stat().st_size - 1), "truncated"),
    "corrupt schema": (lambda path: overwrite(path, 100, b"\xff" * 500), "corrupt"),
    "corrupt page": (lambda path: overwrite(path, 5 * 8192, b"\xff" * 500), "corrupt"),
    "newer": (lambda path: execute(path, "PRAGMA user_version = 99"), "format 99.*upgrade"),
}


@pytest.mark.parametrize(("spoil", "cause"), SPOILED.values(), ids=SPOILED)
async def test_a_file_that_is_not_a_usable_store_is_refused_untouched(path, spoil, cause):
    def files():
        return {file.name: file.is_file() and file.read_bytes() for file in path.parent.iterdir()}

    await (await open_store(path)).close()
    spoil(path)
    before = files()
    with pytest.raises(StoreError, match=cause) as caught:
        await open_store(path)
    assert str(path) in str(caught.value) and not isinstance(caught.value, StoreUnavailable)
    assert files() == before


async def test_a_missing_folder_is_named_and_not_made(tmp_path):
    with pytest.raises(StoreError, match=r"folder .*missing does not exist"):
        await open_store(tmp_path / "missing/shop.db")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["my shop é.db", "file:x?mode=memory", "50%#.db"])
async def test_an_empty_file_of_any_name_becomes_a_store(tmp_path, monkeypatch, opened, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).touch()
    leader = await Leader.of(await opened(name))
    await leader.commit(b"entry")
    await leader.store.close()
    assert await (await opened(tmp_path / name)).read_journal() == [b"entry"]


async def test_a_new_store_is_private_and_the_secret_is_only_for_writers(path, opened):
    def modes():
        return {file.name: stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()}

    store = await opened(path)
    await store.try_lead()
    assert set(modes().values()) == {0o600}
    await store.close()
    for shared, expected in ((0o644, 0o600), (0o664, 0o660)):
        path.chmod(shared)
        store = await opened(path)
        await store.try_lead()
        secret = (await store.leader()).secret.encode()
        assert modes()["shop.db-leader"] == expected
        await store.close()
        assert secret not in path.read_bytes()


async def test_commits_are_flushed_through_the_log(path, opened):
    connection = (await opened(path))._writer.connection
    assert [connection.pragma(name) for name in ("journal_mode", "synchronous", "fullfsync")] == ["wal", 2, 1]


async def test_a_symlink_names_the_same_store(path, opened):
    link = path.with_name("link.db")
    link.symlink_to(path)
    assert await (await opened(link)).try_lead() == 1
    assert await (await opened(path)).try_lead() is None


@pytest.mark.parametrize("idle", [True, False])
async def test_a_leader_whose_lock_file_is_deleted_is_fenced_by_its_successor(
    path, opened, idle, monkeypatch
):
    """On a system where the database itself cannot be locked."""
    monkeypatch.setattr("callboard.persistence.sqlite.file_locks.HAS_LOCKS", False)
    monkeypatch.setattr("callboard.persistence.sqlite.store._WATCH_SECONDS", 0.01)
    old = await Leader.of(await opened(path))
    os.unlink(f"{path}-lock")
    new = await Leader.of(await opened(path))
    if idle:
        await old.store.deposed()
    with pytest.raises(Deposed):
        await old.commit(b"stale")
    assert not old.store.is_leading()
    await old.store.close()
    assert (await new.store.leader()).epoch == new.epoch
    assert await new.store.read_journal() == []


async def test_a_cancelled_bid_to_lead_does_not_keep_the_lock(path, opened):
    store = await opened(path)
    bid = asyncio.create_task(store.try_lead())
    await asyncio.sleep(0)
    bid.cancel()
    await asyncio.wait([bid])
    await take_over(await opened(path))
    assert not store.is_leading()


@pytest.mark.parametrize(
    "content", [b"x" * 6_000_000, puts(JOBS, [job(1, spec="x" * 6_000_000)])], ids=["entry", "rows"]
)
async def test_a_batch_that_finds_no_room_on_disk_is_stored_once_there_is(path, opened, content):
    leader = await Leader.of(await opened(path))
    await leader.commit(b"before")
    batch = leader.batch(content)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000, limits[1]))
    try:
        for _ in range(2):
            with pytest.raises(StoreUnavailable):
                await leader.store.commit(batch)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert await leader.store.read_journal() == [b"before"]
    await leader.store.commit(batch)
    stored = await leader.store.read_journal(), await leader.store.count(Query(JOBS))
    assert stored == (([b"before", content], [[0]]) if isinstance(content, bytes) else ([], [[1]]))


_FORK = """
async def child(inherited):
    try:
        await inherited.read_journal()
    except StoreError as error:
        say("refused" if "fork" in str(error) and not inherited.is_leading() else error)
    await inherited.close()
    own = await open_store(location)
    say(await own.try_lead())
    await own.close()

async def main():
    store = await open_store(location)
    epoch = await store.try_lead()
    committing = asyncio.create_task(store.commit(Batch(epoch, 1, b"x" * 3_000_000)))
    await asyncio.sleep(0)
    if not (pid := os.fork()):
        asyncio.run(child(store))
        os._exit(0)
    await committing
    os.waitpid(pid, 0)
    await store.commit(Batch(epoch, 2, b"after"))
    if not os.fork():
        say("forked")
        sys.stdin.read()
        os._exit(0)
    sys.stdin.read()
"""


async def test_a_forked_child_neither_releases_nor_keeps_its_parents_lock(path, opened):
    with process(_FORK, path) as parent:
        assert [await hear(parent) for _ in range(3)] == ["refused", "None", "forked"]
        store = await opened(path)
        assert await store.try_lead() is None
        parent.kill()
        parent.wait()
        assert await store.try_lead() == 2
        assert [len(entry) for entry in await store.read_journal()] == [3_000_000, 5]


async def test_the_store_in_memory_starts_no_thread():
    before = set(threading.enumerate())
    leader = await Leader.of(memory_store())
    await leader.put(JOBS, [job(1)])
    assert await leader.store.select(Query(JOBS)) == [job(1)]
    assert set(threading.enumerate()) <= before


async def test_a_result_too_long_for_one_text_still_comes_back():
    leader = await Leader.of(memory_store())
    rows = [job(n) for n in range(100)]
    await leader.put(JOBS, rows)
    leader.store._reader.connection.limit(apsw.SQLITE_LIMIT_LENGTH, 2000)
    assert await leader.store.select(Query(JOBS)) == rows


async def test_lists_recovery_and_retention_do_no_more_work_as_history_grows():
    """Counted in SQLite's own instructions, so it does not depend on the machine."""
    tenant = ("tenant", "=", "t")
    filters = [[], [("state", "=", "ready")], [("queue", "=", "rare")], [("task", "=", "rare")]]
    filters += [
        [("queue", "=", "q0"), ("task", "=", "t1")],
        [("run_id", "=", "r")],
        [("run_id", "=", "r"), ("state", "=", "failed")],
        [("idempotency_key", "=", "k")],
    ]
    queries = [Query(JOBS, [tenant, *tests], descending=True, limit=20) for tests in filters]
    queries += [
        Query(RUNS, [tenant, (name, "=", "rare")], limit=20) for name in ("name", "status", "parent_id")
    ]
    queries += [Query(table, [("state", "in", ["ready", "running"])]) for table in (JOBS, RUNS)]
    finished = [("state", "in", ["completed", "failed"]), ("id", ">", "")]
    queries += [Query(table, finished, limit=20, columns=["id", "ended_at"]) for table in (JOBS, RUNS)]
    queries += [
        Query(RUNS, [("root_id", "in", ["a", "b"])]),
        Query(RUN_FACTS, [("id", "prefix in", ["000001:"])]),
        Query(RECEIPTS, [("subject", "in", ["a"])], limit=20),
        Query(DEFINITIONS, [("id", "missing from", [(RUNS, "definition")])]),
    ]
    leader = await Leader.of(memory_store())
    connection = leader.store._reader.connection
    await leader.put(JOBS, [job(0, queue="rare", task="rare", idempotency_key="k")])
    await leader.put(DEFINITIONS, [["unused", "{}"]])

    async def work_with_history(numbers):
        old = {"state": "completed", "ended_at": 1.0, "tenant": "t"}
        await leader.put(
            JOBS, [job(n, queue=f"q{n % 2}", task=f"t{n % 2}", run_id="r", **old) for n in numbers]
        )
        await leader.put(RUNS, [row(RUNS, f"{n:06}", name="w", definition="d", **old) for n in numbers])
        await leader.put(RUN_FACTS, [[f"{n:06}:0", []] for n in numbers])
        await leader.put(RECEIPTS, [row(RECEIPTS, f"{n:06}", subject=str(n)) for n in numbers])
        work = []
        for query in queries:
            ticks = []
            connection.set_progress_handler(lambda ticks=ticks: bool(ticks.append(1)), 100)
            sqlite_rows.select(connection, query)
            work.append(len(ticks))
        connection.set_progress_handler(None)
        return work

    short, long = await work_with_history(range(1, 1000)), await work_with_history(range(1000, 5000))
    assert max(short) > 10
    assert [query for query, a, b in zip(queries, short, long, strict=True) if b > a + 5] == []
