import asyncio
import itertools
import logging

from callboard import App, Engine


async def test_a_start_that_is_cancelled_at_any_point_logs_nothing_and_can_be_repeated(caplog):
    app = App()
    app.task(name="answer")(lambda: 42)
    engine = Engine(":memory:", app)
    for turns in itertools.count():
        starting = asyncio.create_task(engine.start())
        for _ in range(turns):
            await asyncio.sleep(0)
        if not starting.cancel():
            break
        await asyncio.wait([starting])
        assert (starting.cancelled(), engine.is_open) == (True, False)
    assert (await (await engine.enqueue("answer")).wait()).result == 42
    await engine.close()
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == []
