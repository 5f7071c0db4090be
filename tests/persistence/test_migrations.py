from contextlib import closing
from typing import NamedTuple

import apsw
import pytest
from callboard.persistence import admin, migrations
from callboard.persistence.migrations import Migration
from callboard.persistence.schema import JOBS, TABLES, Table
from callboard.persistence.sql import indexes
from callboard.persistence.store import Query
from callboard.workflow.errors import StoreError

from tests.persistence.stores import Leader, job, take_over

THIS = migrations.current_format()

# A made-up next format, with a new table that is indexed and filled from the jobs.
TAGS = Table("tags", NamedTuple("TagRow", [("id", str), ("tag", str)]))
_THEN = [
    "CREATE INDEX tags_by_tag ON tags (tag) WHERE tag IS NOT NULL",
    "INSERT INTO tags SELECT id, task FROM jobs",
]
ADD_TAGS = Migration(
    sqlite=["CREATE TABLE tags (id TEXT NOT NULL PRIMARY KEY, tag TEXT)", *_THEN],
    postgres=['CREATE TABLE tags (id text COLLATE "C" PRIMARY KEY, tag text COLLATE "C")', *_THEN],
)


def release_next_format(patch, migration=ADD_TAGS):
    patch.setattr(migrations, "MIGRATIONS", [*migrations.MIGRATIONS, migration])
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
async def in_this_format(location, opened):
    leader = await Leader.of(await opened(location))
    await leader.put(JOBS, [job(1)])
    await leader.commit(b"{}")
    await leader.store.close()
    return location


async def test_a_new_leader_migrates_the_store_into_what_the_schema_builds(
    in_this_format, new_location, opened, monkeypatch, request
):
    before = structure(in_this_format, request)
    with monkeypatch.context() as patch:
        release_next_format(patch)
        store = await opened(in_this_format)
        assert structure(in_this_format, request) == before
        assert f"older format {THIS}" in (await admin.check(in_this_format))[0]
        await store.try_lead()
        assert await store.select(Query(TAGS)) == [[job(1)[0], "add"]]
        assert await store.read_journal() == [b"{}"]
        await store.close()
        fresh = new_location("postgres" if "?" in in_this_format else "sqlite")
        await opened(fresh)
        assert structure(in_this_format, request) == structure(fresh, request) != before
    with pytest.raises(StoreError, match=f"format {THIS + 1}"):
        await opened(in_this_format)


async def test_a_migration_that_fails_leaves_the_old_format_and_no_leader(
    in_this_format, opened, monkeypatch, request
):
    before = structure(in_this_format, request)
    with monkeypatch.context() as patch:
        fault = "DROP TABLE absent"
        release_next_format(patch, Migration([*ADD_TAGS.sqlite, fault], [*ADD_TAGS.postgres, fault]))
        with pytest.raises(StoreError, match="absent"):
            await (await opened(in_this_format)).try_lead()
    assert structure(in_this_format, request) == before
    assert (await take_over(await opened(in_this_format))).epoch == 2


async def test_a_follower_cannot_lead_a_store_that_a_newer_release_has_migrated(
    in_this_format, opened, monkeypatch
):
    follower = await opened(in_this_format)
    with monkeypatch.context() as patch:
        release_next_format(patch)
        await (await Leader.of(await opened(in_this_format))).store.close()
    with pytest.raises(StoreError, match=f"format {THIS + 1}"):
        await follower.try_lead()
