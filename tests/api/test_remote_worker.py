"""However a worker in another process is stopped, the leader does not go on listing it."""

import asyncio

import pytest
from callboard import App, Engine, RemoteWorker

from tests.transport.rpc.rig import WORKER, server_on, until


class SlowAttach:
    """Once `slow` is set, the server is slow to carry out an attach, even if its caller has gone."""

    def __init__(self, work, monkeypatch):
        self.slow, self.delayed = False, []
        attach = type(work).attach

        async def late(service, worker):
            await asyncio.sleep(0.2)
            await attach(service, worker)

        async def maybe_late(service, worker):
            if self.slow:
                self.delayed.append(asyncio.create_task(late(service, worker)))
                await asyncio.shield(self.delayed[-1])
            else:
                await attach(service, worker)

        monkeypatch.setattr(type(work), "attach", maybe_late)


@pytest.fixture
def app():
    app = App()
    app.task(name="nothing")(lambda: None)
    return app


@pytest.fixture
async def served(app, monkeypatch):
    async with server_on(":memory:") as server:
        engine = server._engine
        yield engine, RemoteWorker(server.url, WORKER, app), SlowAttach(engine.host.work, monkeypatch)


async def test_a_start_that_is_cancelled_while_attaching_detaches(served):
    engine, worker, attach = served
    attach.slow = True
    starting = asyncio.create_task(worker.start())
    await until(lambda: attach.delayed)
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    await asyncio.gather(*attach.delayed)
    assert await engine.list_workers() == []


async def test_a_detach_does_not_overtake_the_links_own_attach(served):
    engine, worker, attach = served
    await worker.start()
    attach.slow = True
    await until(lambda: attach.delayed)
    await worker.close()
    await asyncio.gather(*attach.delayed)
    assert await engine.list_workers() == []


async def test_a_followers_detach_does_not_overtake_its_attach(app, tmp_path, monkeypatch):
    async with Engine(tmp_path / "store.db") as leader:
        attach = SlowAttach(leader.host.work, monkeypatch)
        async with Engine(tmp_path / "store.db", app):
            attach.slow = True
            await until(lambda: attach.delayed)
        await asyncio.gather(*attach.delayed)
        assert await leader.list_workers() == []
