import itertools

import pytest
from callboard.persistence.open import open_store

from tests.pgbouncer import pgbouncer as pgbouncer

_schemas = itertools.count(1)


@pytest.fixture(scope="session")
def shared_database(postgres):
    return postgres.new_database()


@pytest.fixture
def new_location(request, tmp_path):
    """Names an unused store of a kind. On PostgreSQL it is a schema, which is cheaper than a database."""

    def new(kind):
        name = f"store_{next(_schemas)}"
        if kind == "pooled":
            return request.getfixturevalue("pgbouncer").url(new("postgres"))
        if kind == "postgres":
            return f"{request.getfixturevalue('shared_database')}?schema={name}"
        return ":memory:" if kind == "memory" else str(tmp_path / f"{name}.db")

    return new


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, new_location):
    return new_location(request.param)


@pytest.fixture
async def opened():
    """`open_store`, with each store closed after the test."""
    stores = []

    async def open_one(location):
        stores.append(await open_store(location))
        return stores[-1]

    yield open_one
    for store in stores:
        await store.close()
