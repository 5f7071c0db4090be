"""Stores that earlier releases wrote, and stores that have been moved, still run to the end."""

import asyncio
import gzip

import pytest
from callboard import Engine
from callboard.persistence import admin
from callboard.persistence.migrations import current_format
from callboard.persistence.open import open_store

from tests.persistence.formats.sample import AWKWARD, fill, path_of, shop

FORMATS = range(1, current_format() + 1)
PATIENCE = 40


async def unpacked(format, folder):
    path = folder / "sample.db"
    path.write_bytes(gzip.decompress(path_of(format).read_bytes()))
    store = await open_store(path)
    try:
        await store.try_lead()  # This migrates it, and leaves the journal as it is.
        assert await store.read_journal()
    finally:
        await store.close()
    return path


async def run_to_the_end(store):
    assert await admin.check(store) == []
    calls = []
    async with Engine(store, shop(calls)) as engine:
        (gate,) = (await engine.list_gates()).items
        await engine.run(gate.run_id).approve("go")
        assert (await engine.list_jobs(queue="paused")).items[0].state == "pending"
        await engine.resume_queue("paused")
        runs = {run.name: await engine.run(run.id).wait(PATIENCE) for run in (await engine.list_runs()).items}
        for job in (await engine.list_jobs()).items:
            await engine.job(job.id).wait(PATIENCE)

        completed = dict.fromkeys(("done", "parent", "child", "fan", "nap", "gated"), "completed")
        assert {name: run.state for name, run in runs.items()} == {**completed, "saga": "compensated"}
        assert runs["fan"].context["total"] == 30
        assert runs["parent"].context["child"] == {"stalled": "stalled"}
        assert runs["done"].context == {**AWKWARD, "done": "done"}
        assert AWKWARD.items() <= runs["gated"].context.items()
        done = engine.run(runs["done"].id)
        assert (await done.history())[-1].state == "completed"
        assert await engine.submit(await done.definition(), idempotency_key="k") == done
        (letter,) = (await engine.list_dead_letters()).items
        dead = await engine.job(letter.job_id).get()
        assert (dead.error, dead.payload) == ("no stock", AWKWARD)
        assert (await engine.get_schedule("daily")).last_started_id is not None
    # What had finished does not run again.
    unfinished = ["approved", "later", "paused", "square 3", "square 4", "stalled", "total", "undo charge"]
    assert sorted(call for call in calls if call != "daily") == [*unfinished, "woken"]
    assert "daily" in calls


@pytest.mark.parametrize("format", FORMATS)
async def test_a_sample_runs_to_the_end_on_sqlite(format, tmp_path):
    await run_to_the_end(await unpacked(format, tmp_path))


@pytest.mark.parametrize("format", FORMATS)
async def test_a_sample_runs_to_the_end_on_postgres(format, tmp_path, postgres_url):
    await admin.copy(await unpacked(format, tmp_path), postgres_url)
    await run_to_the_end(postgres_url)


async def test_live_runs_are_copied_there_worked_on_and_copied_back(tmp_path, postgres_url):
    await fill(tmp_path / "first.db", lambda: asyncio.sleep(0))
    await admin.copy(tmp_path / "first.db", postgres_url)
    async with Engine(postgres_url, passive=True) as engine:
        made_there = await engine.enqueue("other")
        await made_there.cancel()
    await admin.copy(postgres_url, tmp_path / "back.db")
    await run_to_the_end(tmp_path / "back.db")
    async with Engine(tmp_path / "back.db") as engine:
        assert (await engine.job(made_there.id).get()).state == "cancelled"
