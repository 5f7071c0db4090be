from callboard import App, Engine
from callboard.persistence.open import open_store


async def test_reading_small_jobs_in_order_loads_no_large_neighbour(location, monkeypatch):
    # As in a store of an older format, whose large results are in their rows.
    monkeypatch.setattr("callboard.workflow.values.tags.LARGE_BYTES", 1 << 20)
    app = App()

    @app.task
    async def make(size: int):
        return "x" * size

    sizes = [1] * 100 + [1, 100_000] * 20
    async with Engine(location, app) as engine:
        jobs = await engine.enqueue_many(make, [{"size": size} for size in sizes])
        for job in jobs:
            await job.wait()
    store, answers = await open_store(location), []
    select = store.select

    async def measured(query):
        rows = await select(query)
        answers.append(len(str(rows)))
        return rows

    async with Engine(store) as engine:
        monkeypatch.setattr(store, "select", measured)
        assert [len((await engine.job(job.id).get()).result) for job in jobs] == sizes
    assert max(answers) < 150_000
    assert len(answers) < 40  # The small ones still come many at a time.
