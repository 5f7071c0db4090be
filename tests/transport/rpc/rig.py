"""A real server, client and worker on the test's own loop, and a relay that can break their connections."""

from contextlib import AsyncExitStack, asynccontextmanager
from inspect import isawaitable

import anyio
import pytest
from callboard import Client, Engine, Limits, RemoteWorker
from callboard.server import Credentials, Server

from tests.behaviour.stage import PATIENCE
from tests.relay import Relay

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


class Rig:
    """Clients and workers reach the server through `relay`, and `engine` is the server's own."""

    def __init__(self, store, stack):
        self.store, self.stack, self.enter = store, stack, stack.enter_async_context
        self.server = self.relay = None
        stack.push_async_callback(self.stop)

    async def start(self, **options):
        """Again after `stop`, it takes the same port."""
        self.server = server_on(self.store, self.relay.port if self.relay else 0, **options)
        await self.server.start()
        self.relay = self.relay or await self.enter(Relay(self.server.url))
        return self

    async def stop(self):
        server, self.server = self.server, None
        if server is not None:
            await server.close()

    @property
    def engine(self):
        return self.server._engine

    @property
    def hub(self):
        """The server's components, for waiting on a state that no call shows."""
        return self.engine.host.hub

    async def client(self, token=KEY, **options):
        return await self.enter(Client(self.relay.url, token, **options))

    async def worker(self, app, **options):
        return await self.enter(RemoteWorker(self.relay.url, WORKER, app, **{"drain_timeout": 0, **options}))

    def lose_one_reply(self, method, holding=b'"value"'):
        """Gives a list that gains an entry once a reply to that call has been cut off."""
        lost = []

        def loses(request, reply):
            if not lost and b'"method":"%b"' % method.encode() in request and holding in reply:
                lost.append(reply)
                return True

        self.relay.loses = loses
        return lost


@pytest.fixture
async def unstarted(tmp_path):
    async with AsyncExitStack() as stack:
        yield Rig(tmp_path / "store.db", stack)


@pytest.fixture
async def rig(unstarted):
    return await unstarted.start()


async def until(condition):
    """For a state that no event announces. `condition` may be async."""
    with anyio.fail_after(PATIENCE):
        while not (await outcome if isawaitable(outcome := condition()) else outcome):
            await anyio.sleep(0.005)


def endings(job):
    return [attempt.ending for attempt in job.attempts]
