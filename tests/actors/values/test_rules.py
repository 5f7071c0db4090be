"""Rules that must wait for a large value, across restarts and when it is lost."""

import pytest
from callboard import App, Engine, Workflow, at
from callboard.actors.contract.blobs import Blobs
from callboard.actors.contract.requests import WorkerProfile
from callboard.testing import HANG, TestEngine
from callboard.workflow.blobs.names import missing

ITEMS = [{"n": n, "pad": "x" * 900} for n in range(30)]

app = App()


@app.task
async def number(item: dict):
    return item["n"]


@pytest.fixture
def lose_blobs(monkeypatch):
    async def get(self, tenant, name):
        raise missing(name)

    return lambda: monkeypatch.setattr(Blobs, "get", get)


async def half_way(engine):
    workflow = Workflow("fan")
    workflow.fan_out("number", number, items_from="items", max_parallel=2)
    run = await engine.submit(workflow, {"items": ITEMS})
    await engine.settle()
    assert len(engine.calls) == 2
    engine.fake(number, number.function)
    return run


async def test_a_fan_out_reads_its_array_again_after_a_restart():
    async with TestEngine(app, fakes={number: HANG}) as engine:
        run = await half_way(engine)
        await engine.restart()
        assert (await engine.finish(run)).context["number"] == {"results": list(range(30))}


async def test_a_fan_out_whose_array_is_lost_fails_and_can_be_retried_once_it_is_back(
    lose_blobs, monkeypatch
):
    async with TestEngine(app, fakes={number: HANG}) as engine:
        run = await half_way(engine)
        lose_blobs()
        await engine.restart()
        step = (await run.wait(load=False)).steps["number"]
        assert step.state == "failed"
        assert step.error.startswith("cannot fan out over 'items': the large value")
        monkeypatch.undo()
        await run.retry()
        assert (await engine.finish(run)).context["number"] == {"results": list(range(30))}


async def test_a_lost_value_fails_only_the_step_whose_test_leads_into_it(lose_blobs):
    workflow = Workflow("tests")
    for name, test in {"beside": at("table.ok").eq(1), "inside": at("table.items.0.n").eq(0)}.items():
        workflow.step(name, number, args=[{"n": 1}], when=test, on_failure="continue")
    async with TestEngine(app) as engine:
        lose_blobs()
        run = await engine.submit(workflow, {"table": {"ok": 1, "items": [{"n": 0}] * 3000}})
        steps = (await run.wait(load=False)).steps
    assert (steps["beside"].state, steps["inside"].state) == ("completed", "failed")
    assert steps["inside"].error.startswith("`when` cannot be tested: the large value")


async def test_a_new_leader_counts_a_running_job_whose_key_is_inside_a_large_value(tmp_path):
    own = App()

    @own.task(limits=[own.limit("each", concurrent=1, key="customer")])
    async def ship(**order): ...

    worker, wide = WorkerProfile("w"), {f"line{n}": n for n in range(3000)}
    async with Engine(tmp_path / "store.db", own, concurrency=0) as engine:
        await engine.enqueue(ship, {"customer": "a", **wide})
        assert len(await engine.host.work.claim(worker, 5, 60, 10)) == 1
        _, other = await engine.enqueue_many(ship, [{"customer": "a"}, {"customer": "b"}])
    async with Engine(tmp_path / "store.db", own, concurrency=0) as engine:
        assert [each.job_id for each in await engine.host.work.claim(worker, 5, 60, 10)] == [other.id]
