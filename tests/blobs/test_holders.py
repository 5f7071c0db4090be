"""Each kind of thing that can hold a real large value keeps it alone, and frees it when it goes."""

import pytest
from callboard import App, Context, NonRetryable, NotFound, Workflow
from callboard.workflow.blobs.names import link

from tests.blobs.rig import content

SIZE = 30_000
app = App()


@app.task
async def make(seed: int) -> bytes:
    return content(seed)


@app.task
async def make_item(item: int) -> bytes:
    return content(item)


@app.task
async def refuse(ctx: Context) -> None:
    raise NonRetryable("no")


@pytest.fixture(params=["sqlite", "postgres"])
async def site(request, new_site):
    return await new_site(request.param).start(app, retention=100)


async def at_gate(site):
    while not (await site.engine.list_gates()).items:
        await site.settle()


async def test_a_parked_run_keeps_its_input_its_results_its_items_and_its_childrens(site):
    child = Workflow("child").step("inner", make, payload={"seed": 4})
    workflow = (
        Workflow("parent")
        .step("made", make, payload={"seed": 1})
        .fan_out("items", make_item, items_from="seeds", after="made")
        .sub_workflow("nested", child, after="items")
        .gate("hold", after="nested")
    )
    run = await site.engine.submit(workflow, {"given": content(0), "seeds": [2, 3, 1]})
    await at_gate(site)
    await site.outlast_grace()
    await site.start(app, retention=100)
    await site.outlast_grace()
    assert await site.held() == 5 * SIZE
    run = site.engine.run(run.id)
    await run.approve("hold", data=content(5))
    context = (await run.wait()).context
    found = [context["given"], context["made"], *context["items"]["results"], context["nested"]["inner"]]
    assert [*found, context["hold"]["data"]] == [content(seed) for seed in (0, 1, 2, 3, 1, 4, 5)]
    await site.outlast_grace()
    assert await site.is_bare()


async def test_a_cache_hit_keeps_a_result_after_its_entry_and_its_first_run_are_gone(site):
    cached = Workflow("cached").step("made", make, payload={"seed": 1}, cache=True)
    first = await site.engine.submit(cached)
    await first.wait()
    second = await site.engine.submit(cached.gate("hold", after="made"))
    await at_gate(site)
    await site.outlast_grace()
    with pytest.raises(NotFound):
        await first.get()
    assert await site.engine.clear_cache() == 0
    await site.start(app, retention=100)
    kept = await site.engine.run(second.id).get()
    assert (kept.steps["made"].state, kept.context["made"]) == ("cache_hit", content(1))


async def test_a_replayed_step_keeps_its_context_after_its_run_is_gone(site):
    run = await site.engine.submit(Workflow("failing").step("only", refuse), {"given": content(0)})
    await run.wait()
    await site.engine.pause_queue("default")
    (letter,) = (await site.engine.list_dead_letters()).items
    replay = await site.engine.replay_dead_letter(letter.id)
    await site.outlast_grace()
    with pytest.raises(NotFound):
        await run.get()
    assert await site.held() == SIZE
    await replay.cancel()
    await site.outlast_grace()
    assert await site.is_bare()


async def test_a_job_keeps_its_payload_and_its_result_for_ever_with_no_retention(site):
    await site.start(app)
    waiting = await site.engine.enqueue("idle", {"data": content(0)})
    done = await site.engine.enqueue(make, {"seed": 1})
    await done.wait()
    await site.outlast_grace()
    await site.start(app)
    await site.outlast_grace()
    waiting, done = [await site.engine.job(job.id).get() for job in (waiting, done)]
    assert (waiting.payload, done.result) == ({"data": content(0)}, content(1))


async def test_a_schedule_frees_what_it_held_when_it_is_replaced_or_deleted(site):
    await site.start(app)
    old, new = await site.put(content(0)), await site.put(content(1))
    for name in (old, new):
        await site.engine.create_schedule("s", "0 0 29 2 *", "idle", payload={"x": link(name)}, replace=True)
        await site.advance(0)
    await site.outlast_grace()
    assert [row.id for row in await site.rows()] == [new]
    await site.engine.delete_schedule("s")
    await site.outlast_grace()
    assert await site.is_bare()


async def test_a_definition_keeps_what_it_names_while_a_run_uses_it(site):
    name = await site.put(content(0))
    workflow = Workflow("later").gate("hold").step("use", "idle", payload={"x": link(name)}, after="hold")
    run = await site.engine.submit(workflow)
    await site.outlast_grace()
    assert await site.get(name) == content(0)
    await run.cancel()
    await site.outlast_grace()
    assert await site.is_bare()
