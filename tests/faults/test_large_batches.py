"""No value that reaches a database can be near the gigabyte that it refuses."""

import asyncio

import pytest
from callboard import App, Context, Engine, Workflow
from callboard.persistence.journal import encoding
from callboard.persistence.open import open_store
from callboard.persistence.store import Checkpoint

from tests.behaviour.stage import finish
from tests.faults.conftest import slow

COPIES = 40


class Measured:
    """A store that notes the size of each value that it is given."""

    def __init__(self, real):
        self.real, self.sizes = real, []

    def __getattr__(self, name):
        return getattr(self.real, name)

    async def commit(self, batch):
        content = batch.content
        parts = [rows for _, rows in content.puts] if isinstance(content, Checkpoint) else [content]
        self.sizes += map(len, parts)
        await self.real.commit(batch)


def app_of(size):
    app, everyone = App(), asyncio.Barrier(COPIES)

    @app.task
    async def large():
        return "x" * size

    @app.task
    async def measure(results):
        return len(results[0])

    @app.task
    async def large_progress(ctx: Context):
        await everyone.wait()
        ctx.progress("x" * size)

    return app


def fan_ins(copies):
    workflow = Workflow("w", context={"items": [0]}).fan_out("each", "large", items_from="items")
    for number in range(copies):
        workflow.fan_in(f"s{number}", "measure", after="each")
    return workflow


def side_by_side(task, **options):
    workflow = Workflow("w")
    for number in range(COPIES):
        workflow.step(f"s{number}", task, **options)
    return workflow


@pytest.mark.parametrize(
    ("workflow", "result"),
    [
        (fan_ins(COPIES), 10_000),
        (side_by_side("large", cache=True), "x" * 10_000),
        (side_by_side("large_progress"), None),
    ],
    ids=["fan-ins", "results and cache hits", "progress"],
)
async def test_a_batch_of_any_size_is_stored_in_bounded_parts(location, monkeypatch, workflow, result):
    monkeypatch.setattr(encoding, "PART_BYTES", 50_000)
    store = Measured(await open_store(location))
    async with Engine(store, app_of(10_000)) as engine:
        runs = [await finish(engine, workflow) for _ in range(2)]
        histories = [await engine.run(run.id).history() for run in runs]
    assert max(store.sizes) <= 50_000 < sum(store.sizes) / 10
    async with Engine(location) as engine:
        for run, history in zip(runs, histories, strict=True):
            stored = await engine.run(run.id).get()
            assert [stored.context[f"s{number}"] for number in range(COPIES)] == [result] * COPIES
            assert await engine.run(run.id).history() == history


@slow
@pytest.mark.timeout(600)
async def test_one_turn_that_makes_more_than_a_gigabyte_is_stored(tmp_path):
    async with Engine(tmp_path / "store.db", app_of(4_000_000)) as engine:
        run = await (await engine.submit(fan_ins(260))).wait()
    assert (run.state, run.context["s259"]) == ("completed", 4_000_000)
