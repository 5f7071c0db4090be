from contextlib import closing

import apsw
import pytest
from callboard.persistence import admin, formats, indexes
from callboard.persistence.formats import Migration
from callboard.persistence.schema import JOBS, TABLES, Table
from callboard.persistence.store import Query
from callboard.workflow.errors import StoreError

from tests.persistence.stores import Leader, job, take_over

# A made-up format 2, with a new table that is indexed and filled from the jobs.
TAGS = Table("tags", "text", changing={"tag": "text"}, fixed={})
_THEN = [
    "CREATE INDEX tags_by_tag ON tags (tag) WHERE tag IS NOT NULL",
    "INSERT INTO tags SELECT id, task FROM jobs",
]
ADD_TAGS = Migration(
    sqlite=["CREATE TABLE tags (id TEXT NOT NULL PRIMARY KEY, tag TEXT)", *_THEN],
    postgres=['CREATE TABLE tags (id text COLLATE "C" PRIMARY KEY, tag text COLLATE "C")', *_THEN],
)


def release_format_2(patch, migration=ADD_TAGS):
    patch.setattr(formats, "MIGRATIONS", [migration])
    patch.setitem(TABLES, "tags", TAGS)
    patch.setitem(indexes.LOOKUPS, TAGS, ("tag",))


def structure(location, request):
    if "?schema=" not in location:
        with closing(apsw.Connection(location)) as connection:
            return connection.pragma("user_version"), sorted(
                connection.execute("SELECT name, sql FROM sqlite_schema")
            )
    url, schema = location.split("?schema=")
    described = request.getfixturevalue("postgres").sql(
        f"SELECT version FROM {schema}.callboard_format;"
        "SELECT table_name, column_name, data_type, collation_name, is_nullable"
        " FROM information_schema.columns"
        f" WHERE table_schema = '{schema}' ORDER BY 1, 2;"
        f"SELECT indexdef FROM pg_indexes WHERE schemaname = '{schema}' ORDER BY indexname",
        url,
    )
    return described.replace(schema, "")


@pytest.fixture
async def in_format_1(location, opened):
    leader = await Leader.of(await opened(location))
    await leader.put(JOBS, [job(1)])
    await leader.commit(b"{}")
    await leader.store.close()
    return location


async def test_a_new_leader_migrates_the_store_into_what_the_schema_builds(
    in_format_1, new_location, opened, monkeypatch, request
):
    before = structure(in_format_1, request)
    with monkeypatch.context() as patch:
        release_format_2(patch)
        store = await opened(in_format_1)
        assert structure(in_format_1, request) == before
        assert "older format 1" in (await admin.check(in_format_1))[0]
        await store.try_lead()
        assert await store.select(Query(TAGS)) == [[job(1)[0], "add"]]
        assert await store.read_journal() == [b"{}"]
        await store.close()
        fresh = new_location("postgres" if "?" in in_format_1 else "sqlite")
        await opened(fresh)
        assert structure(in_format_1, request) == structure(fresh, request) != before
    with pytest.raises(StoreError, match="format 2"):
        await opened(in_format_1)


async def test_a_migration_that_fails_leaves_the_old_format_and_no_leader(
    in_format_1, opened, monkeypatch, request
):
    before = structure(in_format_1, request)
    with monkeypatch.context() as patch:
        fault = "DROP TABLE absent"
        release_format_2(patch, Migration([*ADD_TAGS.sqlite, fault], [*ADD_TAGS.postgres, fault]))
        with pytest.raises(StoreError, match="absent"):
            await (await opened(in_format_1)).try_lead()
    assert structure(in_format_1, request) == before
    assert (await take_over(await opened(in_format_1))).epoch == 2


async def test_a_follower_cannot_lead_a_store_that_a_newer_release_has_migrated(
    in_format_1, opened, monkeypatch
):
    follower = await opened(in_format_1)
    with monkeypatch.context() as patch:
        release_format_2(patch)
        await (await Leader.of(await opened(in_format_1))).store.close()
    with pytest.raises(StoreError, match="format 2"):
        await follower.try_lead()
