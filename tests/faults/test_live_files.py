"""What people and their programs do to the files of a SQLite store that is in use."""

import asyncio
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import apsw
import pytest
from callboard import Engine, StoreError
from callboard.cluster import liveness
from callboard.persistence import admin
from callboard.persistence.open import open_store
from callboard.persistence.sqlite import file_locks, log_locks, stdlib_guard
from callboard.persistence.store import StoreUnavailable

from tests.api.cluster.rig import Holder, until
from tests.faults.conftest import give_up
from tests.persistence.stores import Leader, hear, process, take_over

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's locks")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr("callboard.persistence.sqlite.store._WATCH_SECONDS", 0.01)
    (tmp_path / "live").mkdir()
    return tmp_path / "live/shop.db"


@pytest.fixture
async def leader(path):
    store = await open_store(path)
    leader = await Leader.of(store)
    await leader.commit(b"before")
    yield leader
    await store.close()


def elsewhere(script, *arguments, **options):
    command = [sys.executable, "-S", "-c", f"import shutil, sqlite3, sys; {script}", *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


async def after_a_crash(path):
    """The journal as the next process would find it. Copying from here would disturb the locks."""
    copy = path.parent.with_name("crashed")
    shutil.rmtree(copy, ignore_errors=True)
    elsewhere("shutil.copytree(*sys.argv[1:])", path.parent, copy, check=True)
    with_log = await open_store(copy / path.name)
    try:
        return await with_log.read_journal()
    finally:
        await with_log.close()


def sql_here(path, statement="SELECT count(*) FROM jobs"):
    """With the class, which opens a live store for writing on every system."""
    with closing(sqlite3.Connection(path, timeout=0)) as connection:
        connection.execute(statement).fetchall()


def sql_elsewhere(path, statement="SELECT count(*) FROM jobs"):
    script = "c = sqlite3.connect(sys.argv[1], timeout=0); c.execute(sys.argv[2]).fetchall(); c.close()"
    elsewhere(script, path, statement, check=True)


def back_up(path):
    with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(f"{path}.bak")) as target:
        source.backup(target)


def copy_and_read(path):
    for name in ("", "-wal", "-shm"):
        shutil.copy(f"{path}{name}", f"{path}.bak{name}")
    sql_elsewhere(path)


def delete(path, *endings):
    for ending in endings:
        for file in path.parent.glob(f"{path.name}{ending}"):
            shutil.rmtree(file) if file.is_dir() else file.unlink()


def replace_log(path):
    shutil.copy(f"{path}-wal", path.with_name("draft"))
    path.with_name("draft").replace(f"{path}-wal")


USES = {
    "read": sql_here,
    "backup": back_up,
    "copy": copy_and_read,
    "vacuum": lambda path: sql_here(path, "VACUUM"),
    "checkpoint": lambda path: sql_here(path, "PRAGMA wal_checkpoint(TRUNCATE)"),
    "vacuum elsewhere": lambda path: sql_elsewhere(path, "VACUUM"),
    "checkpoint elsewhere": lambda path: sql_elsewhere(path, "PRAGMA wal_checkpoint(TRUNCATE)"),
}
LOSSES = {
    "log": lambda path: delete(path, "-wal"),
    "index": lambda path: delete(path, "-shm"),
    "log and index": lambda path: delete(path, "-wal", "-shm"),
    "log replaced": replace_log,
    "all but the database": lambda path: delete(path, "-*"),
}


@linux
@pytest.mark.parametrize("use", USES.values(), ids=USES)
async def test_other_code_may_use_the_file_and_the_log_stays(path, leader, use):
    log = os.stat(f"{path}-wal")
    use(path)
    assert os.path.samestat(log, os.stat(f"{path}-wal"))
    await leader.commit(b"after")
    assert await after_a_crash(path) == [b"before", b"after"]


def can_write(connect, path):
    """Asks for the lock that a write, a VACUUM and a checkpoint that empties the log all need."""
    try:
        connect(path, "BEGIN IMMEDIATE")
    except (sqlite3.OperationalError, subprocess.CalledProcessError) as error:
        assert "database is locked" in getattr(error, "stderr", str(error))
        return False
    return True


@pytest.fixture
def writer(leader):
    return leader.store._writer


@linux
@pytest.mark.parametrize("name", ["read", "backup", "copy"])
async def test_closing_the_files_here_lets_nobody_into_a_commit(path, writer, name):
    with writer.transaction():
        USES[name](path)
        assert not can_write(sql_elsewhere, path)
    assert can_write(sql_elsewhere, path)


@linux
async def test_the_standard_library_and_a_commit_wait_for_each_other(path, writer):
    with writer.transaction():
        assert not can_write(sql_here, path)
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            sql_here(path, "VACUUM")
    writer.connection.set_busy_timeout(0)
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        with pytest.raises(apsw.BusyError), writer.transaction():
            pass


@linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_forked_child_leaves_its_parents_transaction_locked(path, writer):
    with writer.transaction():
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        assert not can_write(sql_elsewhere, path)


@linux
async def test_a_connection_that_outlives_the_store_keeps_its_log(path, leader):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("SELECT * FROM journal").fetchall()
        await leader.store.close()
        successor = await take_over(await open_store(path))
        await successor.commit(b"after")
        connection.execute("VACUUM")
        await successor.store.close()
    assert await after_a_crash(path) == [b"before", b"after"]


@pytest.mark.parametrize("name", ["read", "backup", "copy"])
async def test_without_linuxs_locks_the_loss_of_the_log_is_noticed_in_time(path, name, monkeypatch):
    monkeypatch.setattr("callboard.persistence.sqlite.file_locks.HAS_LOCKS", False)
    leader = await Leader.of(await open_store(path))
    for entry in (b"one", b"two", b"three"):
        await leader.commit(entry)
        USES[name](path)
    await leader.commit(b"four")
    assert await after_a_crash(path) == [b"one", b"two", b"three", b"four"]
    await leader.store.close()


@pytest.mark.parametrize(
    "connect",
    [
        lambda path: sqlite3.connect(path),
        lambda path: sqlite3.dbapi2.connect(database=os.path.relpath(path), isolation_level=None),
        lambda path: sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True),
    ],
    ids=["path", "keywords", "uri"],
)
async def test_without_linuxs_locks_the_standard_library_only_reads_a_store_that_is_open_here(
    path, leader, connect, monkeypatch
):
    for module in (sqlite3, sqlite3.dbapi2):
        monkeypatch.setattr(module, "connect", module.connect)  # So that it is put back.
    monkeypatch.setattr(log_locks, "install", lambda: False)
    stdlib_guard.open_read_only.__wrapped__(file_locks.is_held)
    with closing(connect(path)) as connection:
        assert connection.execute("SELECT max(entry) FROM journal").fetchall() == [(b"before",)]
        for statement in ("VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)", "DELETE FROM journal"):
            with pytest.raises(sqlite3.DatabaseError, match=r"readonly|not authorized"):
                connection.execute(statement)
    (theirs := path.with_name("theirs.db")).touch()
    with closing(connect(theirs)) as connection:
        connection.execute("CREATE TABLE t (x)")
    await leader.commit(b"after")
    assert await after_a_crash(path) == [b"before", b"after"]
    await leader.store.close()
    with closing(connect(path)) as connection:
        connection.execute("VACUUM")


@linux
async def test_nobody_can_change_the_journal_mode(path, leader):
    with pytest.raises(sqlite3.OperationalError, match="locked"):
        sql_here(path, "PRAGMA journal_mode = DELETE")
    with pytest.raises(subprocess.CalledProcessError):
        sql_elsewhere(path, "PRAGMA journal_mode = DELETE")
    await leader.commit(b"after")
    assert await after_a_crash(path) == [b"before", b"after"]


@linux
@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
async def test_a_commit_rescues_what_was_in_a_deleted_log(path, leader, lose):
    lose(path)
    await leader.commit(b"after")
    assert await after_a_crash(path) == await leader.store.read_journal() == [b"before", b"after"]


@pytest.mark.parametrize("closes", [True, False], ids=["closing", "idle"])
async def test_so_does_a_leader_that_has_nothing_to_commit(path, leader, closes):
    watch = asyncio.create_task(leader.store.deposed())
    delete(path, "-wal")
    await (leader.store.close() if closes else until(path.with_name("shop.db-wal").exists))
    assert await after_a_crash(path) == [b"before"]
    watch.cancel()


_RIVAL = """
async def main():
    store = await open_store(location)
    while (epoch := await store.try_lead()) is None:
        say("following")
        sys.stdin.readline()
    await store.commit(Batch(epoch, 1, b"successor"))
    say("committed")
    sys.stdin.read()
"""


@linux
@pytest.mark.parametrize("newcomer", [True, False])
async def test_a_process_with_an_old_view_of_the_log_leads_only_later_and_with_a_new_one(
    path, leader, newcomer
):
    async def try_again():
        print(file=rival.stdin, flush=True)
        return await hear(rival)

    if newcomer:
        delete(path, "-*")
    with process(_RIVAL, path) as rival:
        assert await hear(rival) == "following"
        if not newcomer:
            delete(path, "-*")
        assert await try_again() == "following"
        await leader.commit(b"after")
        await leader.store.close()
        assert await try_again() == "committed"
    assert await after_a_crash(path) == [b"before", b"after", b"successor"]


@linux
@pytest.mark.parametrize("what", ["-*", "-lock", "-leader", "-peers", "-wal"])
async def test_engines_find_each_other_again_after_a_cleaner_has_been(path, what):
    async with Engine(path) as first, Engine(path) as second:
        jobs = [await first.enqueue("t")]
        delete(path, what)
        await until(lambda: any(path.parent.glob("*-peers/*.sock")) and any(path.parent.glob(f"*{what}")))
        async with Engine(path) as third:
            jobs += [await engine.enqueue("t") for engine in (third, second, first)]
    async with Engine(path) as engine:
        assert {job.id for job in (await engine.list_jobs()).items} == {job.id for job in jobs}


async def test_an_engine_whose_lock_was_deleted_is_not_taken_for_dead(path, monkeypatch):
    holder = Holder()
    async with Engine(path) as leader, Engine(path, holder.app, drain_timeout=0):
        await holder.hold(leader)
        (worker,) = await leader.list_workers()
        monkeypatch.setattr(liveness, "_process_table", lambda _: "of another container")
        delete(path, "-peers/*.lock")
        assert not liveness.is_dead(worker.id, path.with_name("shop.db-peers"))


@pytest.mark.parametrize("folder_too", [True, False])
async def test_a_store_that_is_moved_takes_no_more_and_is_whole(path, leader, folder_too):
    moved = (
        path.parent.rename(path.parent.with_name("new")) / path.name
        if folder_too
        else path.rename(path.with_name("new.db"))
    )
    with pytest.raises(StoreError, match="deleted, moved or replaced"):
        await leader.commit(b"refused")
    await leader.store.close()
    assert (await after_a_crash(moved))[0] == b"before"
    assert not path.exists()


@pytest.mark.parametrize("restore", [os.replace, pytest.param(shutil.copy, marks=linux)])
async def test_a_backup_put_in_place_of_a_live_store_is_left_as_it_is(path, leader, restore, tmp_path):
    await admin.backup(path, tmp_path / "backup.db")
    await leader.commit(b"later")
    restore(tmp_path / "backup.db", path)
    with pytest.raises(StoreError, match="deleted, moved or replaced") as caught:
        await leader.commit(b"refused")
    assert not isinstance(caught.value, StoreUnavailable)
    assert await after_a_crash(path) == [b"before"]


async def test_a_backup_is_not_opened_beside_the_log_of_the_store_that_it_replaced(path, tmp_path):
    await (await open_store(path)).close()
    await admin.backup(path, tmp_path / "backup.db")
    with process(_RIVAL, path) as crashing:
        assert await hear(crashing) == "committed"
    shutil.copy(tmp_path / "backup.db", path)
    with pytest.raises(StoreError, match=r"shop\.db-wal is the log of a store that .* has replaced"):
        await open_store(path)
    assert path.read_bytes() == (tmp_path / "backup.db").read_bytes()


async def test_a_store_made_in_place_of_a_deleted_one_shares_nothing_with_it(path, leader):
    path.unlink()
    with process(_RIVAL, path) as rival:
        assert await hear(rival) == "following"
        with pytest.raises(StoreError, match="deleted, moved or replaced"):
            await leader.commit(b"refused")
        await leader.store.close()
        print(file=rival.stdin, flush=True)
        assert await hear(rival) == "committed"
    assert await after_a_crash(path) == [b"successor"]


async def test_an_engine_whose_store_is_deleted_acknowledges_nothing_more(path):
    engine = Engine(path)
    await engine.start()
    path.unlink()
    stopped = asyncio.gather(engine.wait_closed(), return_exceptions=True)
    while True:  # A call at any moment of its stopping names the cause.
        with pytest.raises(Exception, match="deleted, moved or replaced"):
            await engine.enqueue("t")
        if stopped.done():
            break
        await asyncio.sleep(0)
    await asyncio.gather(engine.close(), return_exceptions=True)


async def test_a_hard_link_is_refused_and_the_first_name_still_works(path):
    with process(_RIVAL, path) as crashing:
        assert await hear(crashing) == "committed"
    os.link(path, link := path.with_name("link.db"))
    with pytest.raises(StoreError, match="hard link"):
        await open_store(link)
    leader = await take_over(await open_store(path))
    assert await leader.store.read_journal() == [b"successor"]
    await leader.store.close()
    await (await open_store(path)).close()


@linux
def test_a_file_that_is_mounted_without_its_folder_is_refused(path):
    inside = path.with_name("in a container.db")
    path.touch(), inside.touch()
    script = 'mount --bind "$1" "$2" && echo mounted && "$0" -m callboard store check --db "$2"'
    sql_here(path, "CREATE TABLE t (x)")
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, sys.executable, path, inside]
    done = subprocess.run(command, capture_output=True, text=True)
    if "mounted\n" not in done.stdout:
        give_up("cannot mount a file")
    assert "mount its folder" in done.stdout + done.stderr
