"""Stores behind PgBouncer. The conformance tests run through it too."""

import asyncpg
import pytest
from callboard import App, Engine
from callboard.persistence import admin
from callboard.persistence.schema import JOBS

from tests.persistence.stores import Leader, contents, job
from tests.pgbouncer import PgBouncer

_DROPPED = "search_path,synchronous_commit,default_transaction_isolation,jit,plan_cache_mode,options"


@pytest.mark.parametrize(
    "settings",
    [{}, {"ignore_startup_parameters": _DROPPED}, {"pool_mode": "transaction", "default_pool_size": 2}],
    ids=["stock", "ignoring", "transaction"],
)
async def test_a_pooled_and_a_direct_engine_share_one_store(postgres, postgres_url, settings):
    app = App()

    @app.task
    async def double(n: int) -> int:
        return 2 * n

    with PgBouncer(postgres, **settings) as pooler:
        async with Engine(pooler.url(postgres_url), app) as pooled, Engine(postgres_url) as direct:
            assert (pooled.role, direct.role) == ("leader", "follower")
            jobs = [await direct.enqueue(double, {"n": n}) for n in range(5)]
            assert [(await each.wait()).result for each in jobs] == [0, 2, 4, 6, 8]
            assert len((await direct.list_jobs(state="completed")).items) == 5
    assert postgres.sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'", postgres_url) == "0"


async def test_a_shared_session_is_neither_trusted_nor_changed(postgres, postgres_url, opened, tmp_path):
    with PgBouncer(postgres, pool_mode="transaction", default_pool_size=1) as pooler:
        url = pooler.url(postgres_url)
        neighbour = await asyncpg.connect(url, statement_cache_size=0)
        await neighbour.execute("SET synchronous_commit = off; CREATE TEMP TABLE jobs (id int)")
        # PgBouncer itself hands one client's application_name on to a client that has none.
        session = (
            "SELECT name, setting FROM pg_settings WHERE name != 'application_name'"
            " UNION ALL SELECT name, statement FROM pg_prepared_statements"
        )
        before = dict(await neighbour.fetch(session))

        leader = await Leader.of(await opened(url))
        await leader.put(JOBS, [job(n) for n in range(100)])
        await leader.commit(b"{}")
        async with leader.store._writer.use(10) as connection:
            assert await connection.fetchval("SHOW synchronous_commit") == "on"
        await admin.backup(url, tmp_path / "backup.db")
        await admin.copy(tmp_path / "backup.db", url + "?schema=copy")
        copied = await contents(await opened(postgres_url + "?schema=copy"))
        assert copied == await contents(leader.store)
        assert len(copied["jobs"]) == 100

        assert dict(await neighbour.fetch(session)) == before
        # A successor ends connections by their names, so the neighbour must not be left with one of those.
        assert await neighbour.fetchval("SHOW application_name") in ("", "callboard")
        await neighbour.close()
        await leader.store.close()


async def test_a_pooler_that_takes_the_log_in_but_answers_no_query_is_passed_over(
    postgres, postgres_url, opened
):
    with PgBouncer(postgres, pool_mode="transaction", default_pool_size=1) as pooler:
        neighbour = await asyncpg.connect(pooler.url(postgres_url), statement_cache_size=0)
        await neighbour.execute("BEGIN")  # The pooler now has no session left for anyone else's queries.
        both = postgres_url.replace("@", f"@127.0.0.1:{pooler.port},")
        store = await opened(both + "?connect_timeout=1")
        assert await store.try_lead() == 1
        await neighbour.close()
