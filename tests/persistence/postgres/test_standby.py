"""A primary and its standby: waiting for it, failing over to it, and finding the right one of the two."""

import asyncio
import socket
from contextlib import nullcontext

import anyio
import pytest
from anyio.to_thread import run_sync
from callboard import App, Engine, NotFound, OutcomeUnknown, Peers
from callboard.persistence import admin
from callboard.persistence.schema import SETTINGS
from callboard.persistence.store import Batch, Checkpoint, Deposed, Query, StoreUnavailable

from tests.persistence.stores import Leader
from tests.pgbouncer import PgBouncer
from tests.postgres import Postgres

_WAITING = "FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND application_name LIKE '%writer'"


@pytest.fixture(scope="module")
def seed(postgres):
    with Postgres(durable=False) as server:
        server.configure(shared_buffers="8MB", wal_retrieve_retry_interval="50ms")
        server.stop()
        yield server


@pytest.fixture
def pair(seed):
    with seed.copy() as primary, seed.copy(standby_of=primary) as standby:
        yield primary, standby


def url_of(*ports):
    hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
    return f"postgresql://{Postgres.user}:{Postgres.password}@{hosts}/postgres"


async def until_true(server, query):
    with anyio.fail_after(30):
        while await run_sync(server.sql, query) != "t":
            await anyio.sleep(0.01)


async def make_synchronous(primary):
    primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
    primary.sql("SELECT pg_reload_conf()")
    await until_true(primary, "SELECT sync_state = 'sync' FROM pg_stat_replication")


async def cut_off(primary, standby):
    """The standby has everything so far, and gets nothing more."""
    position = await run_sync(primary.sql, "SELECT pg_current_wal_flush_lsn()")
    await until_true(standby, f"SELECT pg_last_wal_replay_lsn() >= '{position}'")
    await run_sync(standby.stop)


async def fail_over(primary, standby):
    for step in (lambda: primary.stop("immediate"), standby.start, standby.promote):
        await run_sync(step)


@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pooled"])
async def test_no_commit_returns_until_the_synchronous_standby_has_it(pair, opened, monkeypatch, pooled):
    primary, standby = pair
    await make_synchronous(primary)
    with PgBouncer(primary, pool_mode="transaction") if pooled else nullcontext() as pooler:
        url = pooler.url(primary.url()) if pooled else primary.url()
        leader = await Leader.of(await opened(url + "?lease=600"))
        store = leader.store
        for content in (Checkpoint([(SETTINGS, b'[["key", 1]]')]), b"entry"):
            batch = leader.batch(content)
            await run_sync(standby.stop)
            # Each of these leaves the batch on the primary alone, where the next try finds it.
            for ending in ("pg_cancel_backend", "pg_terminate_backend", "pg_cancel_backend"):
                commit = asyncio.create_task(store.commit(batch))
                await until_true(primary, f"SELECT {ending}(pid) {_WAITING}")
                with pytest.raises(StoreUnavailable):
                    await commit
            if content == b"entry":
                with monkeypatch.context() as patch:
                    patch.setattr("callboard.persistence.postgres.store.CALL_SECONDS", 0.2)
                    for _ in range(2):
                        with pytest.raises(StoreUnavailable, match="in time"):
                            await store.commit(batch)
            await run_sync(standby.start)
            await store.commit(batch)
        await run_sync(primary.stop, "immediate")
    await run_sync(standby.promote)
    promoted = await opened(standby.url())
    assert await promoted.select(Query(SETTINGS)) == [["key", 1]]
    assert await promoted.read_journal() == [b"entry"]


async def test_a_job_is_neither_acknowledged_nor_started_without_the_standby(pair, monkeypatch):
    primary, standby = pair
    await make_synchronous(primary)
    app, started = App(), asyncio.Event()

    @app.task
    async def charge() -> None:
        started.set()

    monkeypatch.setattr("callboard.persistence.journal.stall.STALL_SECONDS", 0.6)
    async with Engine(primary.url() + "?lease=600", app, peers=Peers(patience=0.2)) as engine:
        await engine.enqueue("before")
        await run_sync(standby.stop)
        monkeypatch.setattr("callboard.persistence.postgres.store.CALL_SECONDS", 0.1)
        with pytest.raises(OutcomeUnknown) as caught:
            await engine.enqueue(charge)
        assert "nothing was stored" not in str(caught.value)
        assert not started.is_set()
        monkeypatch.undo()
        await run_sync(standby.start)
        await started.wait()


async def test_an_engine_recovers_from_what_a_lagging_standby_has(pair, caplog):
    primary, standby = pair
    async with Engine(url_of(primary.port, standby.port) + "?lease=600") as engine:
        kept = await engine.enqueue("kept")
        await cut_off(primary, standby)
        lost = await engine.enqueue("lost")
        await fail_over(primary, standby)
        await engine.enqueue("later")
        assert sorted(job.task for job in (await engine.list_jobs()).items) == ["kept", "later"]
        assert (await kept.get()).state == "pending"
        with pytest.raises(NotFound):
            await lost.get()
    assert "lost commits that it had confirmed" in caplog.text


async def test_no_store_builds_on_what_a_failover_has_lost(pair, opened):
    """An idle leader and two candidates share one failover."""
    primary, standby = pair
    url = url_of(primary.port, standby.port)
    idle = await Leader.of(await opened(url + "?schema=idle&lease=1"))
    first, second = [await opened(url + "?schema=elected&lease=600") for _ in range(2)]
    await cut_off(primary, standby)

    await idle.commit(b"lost")
    assert await first.try_lead() == 1
    await fail_over(primary, standby)

    # A leader with nothing to commit stops answering from memory.
    with anyio.fail_after(30):
        await idle.store.deposed()
    # Of two that were given the same epoch, only the one that the database knows can write.
    assert await second.try_lead() == 1
    with pytest.raises(Deposed):
        await first.commit(Batch(1, 1, b"from the first"))
    await second.commit(Batch(1, 1, b"from the second"))
    assert await second.read_journal() == [b"from the second"]


async def test_an_engine_finds_the_primary_and_only_a_backup_uses_a_standby(pair, opened, tmp_path):
    primary, standby = pair
    with socket.create_server(("127.0.0.1", 0)) as silent:
        ports = (silent.getsockname()[1], standby.port, primary.port)
        in_the_query = f"{url_of()}?host=127.0.0.1,127.0.0.1,127.0.0.1&port={','.join(map(str, ports))}"
        for url in (f"{url_of(*ports)}?target_session_attrs=read-write", in_the_query):
            async with Engine(url + "&connect_timeout=0.5") as engine:
                await engine.enqueue("task")
    with pytest.raises(StoreUnavailable, match="read-only, as a standby"):
        await opened(standby.url())
    await until_true(
        standby, f"SELECT pg_last_wal_replay_lsn() >= '{primary.sql('SELECT pg_current_wal_lsn()')}'"
    )
    await admin.backup(standby.url(), tmp_path / "backup.db")
    async with Engine(tmp_path / "backup.db") as engine:
        assert len((await engine.list_jobs()).items) == 2


async def test_a_caller_with_little_time_still_gets_past_a_silent_host(new_location, opened):
    with socket.socket() as first:
        first.bind(("127.0.0.1", 0))
        url = new_location("postgres").replace("@", f"@127.0.0.1:{first.getsockname()[1]},")
        store = await opened(url + "&connect_timeout=600")
        first.listen()
        store._hosts._order.reverse()
        store._lease.session._connection.terminate()
        with pytest.raises(StoreUnavailable):
            async with store._lease.session.use(0.1):
                pass
        assert await store.leader() is None
