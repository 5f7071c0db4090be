"""A limit's key that is inside a large value."""

from callboard import App, Engine
from callboard.actors.contract.requests import WorkerProfile


async def test_a_job_keeps_its_turn_while_its_key_is_loaded(tmp_path):
    app = App()

    @app.task(limits=[app.limit("each", concurrent=1, key="customer")])
    async def ship(**order): ...

    wide = {f"line{n}": n for n in range(3000)}
    async with Engine(tmp_path / "store.db", app, concurrency=0) as engine:
        orders = [{"customer": "a", **wide}, {"customer": "a"}, {"customer": "b"}]
        first, _, other = await engine.enqueue_many(ship, orders)
        claimed = await engine.host.work.claim(WorkerProfile("w"), 5, 60, 10)
        assert [each.job_id for each in claimed] == [first.id, other.id]
