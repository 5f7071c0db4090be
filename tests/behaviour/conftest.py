"""One suite for every way in to the engine. Its tests use nothing but the public API.

To add a way, put a fixture's name in WAYS. The fixture gives a function that takes an app and Engine's
`concurrency`, `queues` and `limits`, and gives an async context manager for the `Operations`. Each call
opens the same store again, and the app's handlers run on the test's own loop.
"""

from contextlib import AsyncExitStack
from functools import partial

import pytest
from callboard import Engine

from tests.api.cluster.rig import through_a_follower  # noqa: F401
from tests.behaviour.stage import Stage
from tests.transport.rpc.rig import over_http  # noqa: F401

WAYS = ["on_sqlite", "on_postgres", "over_http", "through_a_follower"]


@pytest.fixture
def on_sqlite(tmp_path):
    return partial(Engine, tmp_path / "store.db", drain_timeout=0)


@pytest.fixture
def on_postgres(postgres_url):
    return partial(Engine, postgres_url, drain_timeout=0)


@pytest.fixture(params=WAYS)
def way_in(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def stage():
    return Stage()


@pytest.fixture
def app(stage):
    return stage.app


@pytest.fixture
async def start(way_in, app):
    """Opens the engine with the tasks declared so far. Calling it again is a restart."""
    async with AsyncExitStack() as opened:

        async def start(app=app, **options):
            await opened.aclose()
            return await opened.enter_async_context(way_in(app, **options))

        yield start


@pytest.fixture
async def engine(start):
    """For a test that declares no task of its own."""
    return await start()
