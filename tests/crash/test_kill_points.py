"""A signal at each of the instants where other state could be lost."""

import signal

import pytest
from callboard import Workflow


async def submit(site, workflow, context=None):
    async with site.inspect() as engine:
        return (await engine.submit(workflow, context)).id


async def enqueue(site, task, *names):
    async with site.inspect() as engine:
        return [job.id for job in await engine.enqueue_many(task, [{"name": name} for name in names])]


async def finish(site, run_id, last):
    """In a new process. Gives the run, and the handlers that began there."""
    site.launch()
    await site.until_begun(last)
    assert site.end(signal.SIGTERM) == 0
    async with site.inspect() as engine:
        return await engine.run(run_id).get(), site.began()


async def jobs(site, ids):
    async with site.inspect() as engine:
        return [await engine.job(id).get() for id in ids]


async def test_an_interrupted_job_restarts_at_once_and_spends_no_retry(site):
    ids = await enqueue(site, "work", "a")
    site.launch(hang=["a"])
    await site.until_begun("a")
    site.end()
    # No time has to pass: opening the store is enough to put it back.
    (job,) = await jobs(site, ids)
    assert (job.state, job.scheduled_at) == ("pending", job.created_at)
    site.launch()
    await site.until_begun("a")
    site.end(signal.SIGTERM)
    (job,) = await jobs(site, ids)
    assert (job.state, job.retry_count, site.notes("began")[0][3]) == ("completed", 0, 1)
    assert [attempt.ending for attempt in job.attempts] == ["lost", "completed"]


@pytest.mark.parametrize("max_parallel", [1, None])
async def test_in_mid_fan_out(site, max_parallel):
    count, fatal = (40, 25) if max_parallel else (5000, 150)
    workflow = (
        Workflow("w")
        .step("first", "work")
        .fan_out("each", "square", after="first", items_from="items", max_parallel=max_parallel)
        .fan_in("sum", "add", after="each")
    )
    id = await submit(site, workflow, {"items": list(range(count))})
    site.launch(die=[f"item {fatal}"])
    assert site.process.wait(60) == -signal.SIGKILL

    view, began = await finish(site, id, "sum")
    assert view.context["each"] == {"results": [n * n for n in range(count)]}
    assert view.context["sum"] == (count - 1) * count * (2 * count - 1) // 6
    assert len(began) == len(set(began)) and "item 0" not in began
    assert began[-1] == "sum" and {f"item {n}" for n in range(fatal, count)} <= set(began)
    async with site.inspect() as engine:
        assert (await engine.stats()).jobs == {"completed": count + 2}


async def test_at_a_parked_gate_whose_timeout_then_still_fires(site):
    workflow = (
        Workflow("w")
        .step("first", "work")
        .step("fatal", "work", after="first")
        .gate("review", after="first", timeout=1.5, on_timeout="approve")
        .step("last", "work", after=["review", "fatal"])
    )
    id = await submit(site, workflow)
    site.launch(die=["fatal"])
    assert site.process.wait(60) == -signal.SIGKILL

    view, began = await finish(site, id, "last")
    assert (view.state, began) == ("completed", ["fatal", "last"])
    assert view.context["review"] == {"approved": True, "by": "timeout", "data": None}
    gate = view.steps["review"]
    assert gate.started_at <= view.steps["fatal"].started_at
    assert (gate.ended_at - gate.started_at).total_seconds() >= 1.499


async def test_in_mid_rollback(site):
    child = Workflow("child").step("b", "work", compensate="undo")
    child.step("c", "work", after="b", compensate="undo")
    workflow = (
        Workflow("w")
        .step("a", "work", compensate="undo")
        .sub_workflow("sub", child, after="a")
        .step("d", "work", after="sub", compensate="undo")
        .step("doomed", "work", after="d")
    )
    id = await submit(site, workflow)
    for fatal, expected in [
        ("undo d", ["a", "b", "c", "d", "doomed", "undo d"]),
        ("undo b", ["undo d", "undo c", "undo b"]),
    ]:
        site.launch(die=[fatal])
        assert (site.process.wait(60), site.began()) == (-signal.SIGKILL, expected)

    view, began = await finish(site, id, "undo a")
    assert (view.state, began) == ("compensated", ["undo b", "undo a"])
    assert view.error == "step 'doomed' failed: NonRetryable: doomed"


@pytest.mark.parametrize(("instant", "again"), [("before", ["inner", "next"]), ("after", ["next"])])
async def test_between_a_childs_end_and_its_parents_next_step(site, instant, again):
    child = Workflow("child").step("inner", "work")
    id = await submit(site, Workflow("w").sub_workflow("sub", child).step("next", "work", after="sub"))
    site.launch(die_at_commit=[instant, "inner"])
    assert (site.process.wait(60), site.began()) == (-signal.SIGKILL, ["inner"])

    view, began = await finish(site, id, "next")
    assert (view.state, view.context["sub"], began) == ("completed", {"inner": "inner"}, again)
    async with site.inspect() as engine:
        stats = await engine.stats()
    assert (stats.runs, stats.jobs) == ({"completed": 2}, {"completed": 2})


async def test_a_job_that_kills_its_worker_is_dead_lettered_and_its_neighbours_complete(site):
    ids = await enqueue(site, "work", "before", "poison", "after", "last")
    for _ in range(10):
        site.launch(die=["poison"], dawdle=0.02)
        assert site.process.wait(60) == -signal.SIGKILL
    site.launch(die=["poison"])
    await site.until_begun("last")
    assert site.end(signal.SIGTERM) == 0
    ended = await jobs(site, ids)
    assert [job.state for job in ended] == ["completed", "failed", "completed", "completed"]
    assert ended[1].delivery_count == 10
    async with site.inspect() as engine:
        (letter,) = (await engine.list_dead_letters()).items
    assert (letter.job_id, letter.reason) == (ids[1], "too_many_lost_deliveries")


async def test_a_clean_shutdown_drains_and_hands_back_the_rest_at_no_cost(site):
    ids = await enqueue(site, "work", "short", "endless", "unclaimed")
    site.launch(hang=["endless"], until_closing=["short"], engine={"concurrency": 2, "drain_timeout": 0.3})
    await site.until_begun("short", "endless")
    assert site.end(signal.SIGTERM) == 0
    assert [
        (job.state, job.retry_count, [attempt.ending for attempt in job.attempts])
        for job in await jobs(site, ids)
    ] == [("completed", 0, ["completed"]), ("pending", 0, ["released"]), ("pending", 0, [])]


async def test_a_restart_grants_no_extra_burst(site):
    await enqueue(site, "metered", *"abcdef")
    for burst in (3, 0):
        # It is the newest job, so whatever else could be claimed has been by the time that it begins.
        await enqueue(site, "work", "marker")
        site.launch(die=["marker"] if burst else [])
        await site.until_begun("marker")
        site.end()
        assert site.began().count("metered") == burst
