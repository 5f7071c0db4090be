"""A thread that an async handler awaits counts as part of that handler."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from callboard import App, Engine

from tests.behaviour.stage import PATIENCE
from tests.transport.rpc.rig import until


@pytest.mark.parametrize("how", ["timed out", "was cancelled"])
@pytest.mark.parametrize(
    "offload",
    [asyncio.to_thread, anyio.to_thread.run_sync, lambda work: asyncio.gather(asyncio.to_thread(work))],
    ids=["asyncio", "anyio", "spawned"],
)
async def test_the_thread_keeps_the_handlers_place_in_a_limit(offload, how):
    app, seen, let_out = App(), [], threading.Event()

    def work():
        seen.append("start")
        let_out.wait(PATIENCE)
        seen.append("end")

    @app.task(limits=[app.limit("one", concurrent=1)], max_retries=0)
    async def rebuild():
        await offload(work)

    async def held_back():
        assert seen == ["start"]
        return "its handler is still running" in ((await second.get()).waiting_for or "")

    async with Engine(":memory:", app) as engine:
        try:
            first = await engine.enqueue(rebuild, timeout=0.3 if how == "timed out" else 60)
            await until(lambda: seen)
            second = await engine.enqueue(rebuild)
            if how == "was cancelled":
                await first.cancel()
            await until(held_back)
            await (await engine.enqueue(rebuild, delay=60)).cancel()  # Two more commits change nothing.
            assert await held_back()
        finally:
            let_out.set()
        assert (await second.wait(PATIENCE)).state == "completed"
    assert seen == ["start", "end", "start", "end"]


async def test_a_call_that_never_got_a_thread_holds_no_place():
    app, seen, let_out = App(), [], threading.Event()

    @app.task(limits=[app.limit("one", concurrent=1)], max_retries=0)
    async def rebuild(offload: bool):
        if offload:
            await asyncio.get_running_loop().run_in_executor(pool, seen.append, "ran")

    with ThreadPoolExecutor(1) as pool:
        pool.submit(let_out.wait, PATIENCE)
        async with Engine(":memory:", app) as engine:
            await engine.enqueue(rebuild, {"offload": True}, timeout=0.05)
            second = await engine.enqueue(rebuild, {"offload": False})
            assert (await second.wait(PATIENCE / 2)).state == "completed"
        let_out.set()
    assert seen == []
