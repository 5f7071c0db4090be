"""Handlers that wait for work which needs what they hold."""

import asyncio

import pytest
from callboard import App, Context, Engine, Workflow, blocking
from callboard.actors.worker import deadlocks

from tests.behaviour.stage import PATIENCE
from tests.transport.rpc.rig import until


@pytest.fixture(autouse=True)
def _look_often(monkeypatch):
    monkeypatch.setattr(deadlocks, "LOOK_EVERY", 0.01)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if "deadlock" in record.getMessage()]


@pytest.mark.parametrize("awaited", ["job", "run"])
@pytest.mark.parametrize("scarce", ["every slot of this worker (2)", "every place in limit 'api' (2)"])
async def test_a_deadlock_is_named_once(caplog, awaited, scarce):
    app = App()
    limits = [app.limit("api", concurrent=2)] if "limit" in scarce else []
    app.task(name="child", limits=limits)(lambda: None)
    flow = Workflow("inner")
    flow.step("child", "child")

    @app.task(limits=limits)
    async def parent():
        await (await (engine.enqueue("child") if awaited == "job" else engine.submit(flow))).wait()

    async with Engine(":memory:", app, concurrency=9 if limits else 2, drain_timeout=0) as engine:
        await engine.enqueue_many(parent, [{}] * 2)
        await until(lambda: warnings(caplog))
    (warning,) = warnings(caplog)
    assert warning.startswith("Task 'parent'") and f"It waits for {awaited} " in warning and scarce in warning


async def test_a_blocking_handler_is_watched_too(caplog):
    app = App()
    app.task(name="child")(lambda: None)

    @app.task
    def parent(ctx: Context):
        engine.enqueue("child").wait()

    engine = blocking.Engine(":memory:", app, concurrency=1, drain_timeout=0)
    with engine:
        engine.enqueue(parent)
        await until(lambda: warnings(caplog))


async def test_a_wait_for_work_that_another_worker_is_doing_is_no_deadlock(tmp_path, caplog):
    app = App()

    @app.task(queue="children")
    async def child():
        await asyncio.sleep(20 * deadlocks.LOOK_EVERY)

    @app.task
    async def parent(id: str):
        await engine.job(id).wait()

    store = tmp_path / "store.db"
    async with (
        Engine(store, app, queues=["children"]),
        Engine(store, app, queues=["default"], concurrency=1) as engine,
    ):
        job = await engine.enqueue(parent, {"id": (await engine.enqueue(child)).id})
        assert (await job.wait(PATIENCE)).state == "completed"
    assert warnings(caplog) == []


def wait_in_a_child(store: str):
    deadlocks.LOOK_EVERY = 0.01
    with blocking.Engine(store, concurrency=0) as engine:
        engine.enqueue("wait_in_a_child", {"store": store}).wait()


async def test_a_handler_in_a_process_is_watched_too(tmp_path, capfd):
    app, store, seen = App(), str(tmp_path / "store.db"), []
    app.task(executor="process")(wait_in_a_child)
    async with Engine(store, app, concurrency=1, drain_timeout=0) as engine:
        await engine.enqueue("wait_in_a_child", {"store": store})
        await until(lambda: seen.append(capfd.readouterr().err) or "may be in a deadlock" in "".join(seen))
