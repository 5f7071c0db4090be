"""A real server, client and worker on the test's own loop, and a relay that can break their connections."""

from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from callboard import Client, Engine, Limits, RemoteWorker
from callboard.server import Credentials, Server

KEY, READER, STRANGER, WORKER = "key-of-default", "key-that-reads", "key-of-another", "token-of-workers"


def server_on(store, port=0, limits=None, app=None, **options):
    credentials = Credentials(f"{KEY},{READER}:default:ro,{STRANGER}:another", worker_token=WORKER)
    engine = Engine(store, app, concurrency=0, limits=limits or Limits())
    return Server(engine, credentials, port=port, **options)


@pytest.fixture
def over_http(tmp_path):
    @asynccontextmanager
    async def way_in(app, concurrency=100, queues=None, limits=None):
        async with AsyncExitStack() as stack:
            server = await stack.enter_async_context(server_on(tmp_path / "store.db", limits=limits, app=app))
            if concurrency:
                await stack.enter_async_context(
                    RemoteWorker(
                        server.url, WORKER, app, concurrency=concurrency, queues=queues, drain_timeout=0
                    )
                )
            yield await stack.enter_async_context(Client(server.url, KEY))

    return way_in
