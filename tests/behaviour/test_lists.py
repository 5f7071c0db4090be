from datetime import UTC, datetime

from callboard import Workflow

from tests.behaviour.stage import finish, finish_job


async def ids(listing):
    return [item.id for item in (await listing).items]


async def test_runs_and_jobs_are_found_by_their_filters_as_soon_as_they_are_acknowledged(engine, stage):
    stage.broken.add("bad")
    child = Workflow("child").step("inner", "work")
    good = await finish(engine, Workflow("good").sub_workflow("sub", child), idempotency_key="k")
    bad = await finish(engine, Workflow("bad").step("bad", "work", queue="other"))
    parked = await engine.submit(Workflow("parked").gate("go"))
    child_id = good.steps["sub"].child_id
    assert await ids(engine.list_runs()) == [parked.id, bad.id, child_id, good.id]
    for filters, expected in [
        ({"name": "bad"}, [bad.id]),
        ({"name": "nul\0"}, []),
        ({"state": "completed"}, [child_id, good.id]),
        ({"state": "completed", "top_level": True}, [good.id]),
        ({"status": "running"}, [parked.id]),
        ({"parent_id": good.id}, [child_id]),
        ({"idempotency_key": "k"}, [good.id]),
    ]:
        assert await ids(engine.list_runs(**filters)) == expected, filters

    waiting = await engine.enqueue("unserved", idempotency_key="k")
    for filters, expected in [
        ({"task": "unserved"}, [waiting.id]),
        ({"state": "pending"}, [waiting.id]),
        ({"idempotency_key": "k"}, [waiting.id]),
        ({"queue": "other"}, [bad.steps["bad"].job_id]),
        ({"run_id": bad.id, "state": "failed"}, [bad.steps["bad"].job_id]),
        ({"run_id": bad.id, "state": "completed"}, []),
    ]:
        assert await ids(engine.list_jobs(**filters)) == expected, filters
    assert (await engine.stats()).runs == {"completed": 2, "failed": 1, "running": 1}


async def test_a_cursor_walks_each_list_once_while_it_grows(engine, stage):
    stage.broken.add("bad")

    async def add():
        await finish_job(engine, "work", {"name": "bad"})
        await engine.submit(Workflow("w").gate("go"))

    for _ in range(5):
        await add()
    for listing in (engine.list_runs, engine.list_jobs, engine.list_dead_letters, engine.list_gates):
        whole = await listing(include_total=True)
        assert (whole.total, whole.next_cursor) == (len(whole.items), None) and whole.total >= 5
        assert (await listing(oldest_first=True)).items == whole.items[::-1]
        assert (await listing(offset=1, limit=2)).items == whole.items[1:3]
        page = await listing(limit=2)
        walked = page.items
        await add()
        while page.next_cursor:
            page = await listing(limit=2, cursor=page.next_cursor)
            walked += page.items
        assert walked == whole.items


async def test_a_time_window_includes_its_start_and_leaves_out_its_end(engine):
    runs = [await (await engine.submit(Workflow("w").gate("go"))).get() for _ in range(4)]
    jobs = [await (await engine.enqueue("unserved")).get() for _ in range(4)]
    always = {
        "created_after": datetime.min.replace(tzinfo=UTC),
        "created_before": datetime.max.replace(tzinfo=UTC),
    }
    for listing, made in ((engine.list_runs, runs), (engine.list_jobs, jobs)):
        window = {"created_after": made[1].created_at, "created_before": made[3].created_at}
        assert await ids(listing(**window)) == [made[2].id, made[1].id]
        assert len(await ids(listing(**always))) == 4
    for first in range(4):
        gates = await engine.list_gates(created_after=runs[first].created_at, oldest_first=True)
        assert [gate.run_id for gate in gates.items] == [run.id for run in runs[first:]]
        gates = await engine.list_gates(created_before=runs[first].created_at, oldest_first=True)
        assert [gate.run_id for gate in gates.items] == [run.id for run in runs[:first]]


async def test_workers_and_tasks_are_listed(start, stage):
    engine = await start(concurrency=7)
    stage.hold("a")
    await engine.enqueue("work", {"name": "a"})
    await stage.reached("a")
    (worker,) = await engine.list_workers()
    assert (worker.tasks, worker.concurrency, worker.running) == (["undo", "work"], 7, 1)
    assert [task.name for task in await engine.list_tasks()] == ["undo", "work"]
