"""A parked run leaves memory, and comes back for whatever needs it."""

import asyncio
from datetime import UTC, datetime

import pytest
from callboard import App, Conflict, Engine, NotFound, StoreError, Workflow
from callboard.actors.parking import loader, waker
from callboard.persistence.schema import RUN_FACTS, RUNS
from callboard.persistence.store import Query, StoreUnavailable
from callboard.testing import TestEngine
from callboard.workflow.rules import parking

from tests.actors.leader_rig import START, Valve, spin, until
from tests.faults.test_damage import execute

GATE = Workflow("gate").gate("go")


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    return tmp_path / "store.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def app():
    app = App()

    @app.task
    async def double(number: int) -> int:
        return 2 * number

    @app.task
    async def undo(result: int) -> None:
        assert result == 8

    return app


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("ending", ["read", "approve", "time out", "cancel", "deadline"])
async def test_a_parked_run_leaves_memory_and_goes_on_as_it_was(app, restart, ending):
    workflow = Workflow("gated", timeout=600 if ending == "deadline" else None)
    workflow = workflow.step("first", "double", compensate="undo")
    workflow = workflow.gate("review", after="first", timeout=3600, on_timeout="approve")
    async with TestEngine(app) as engine:
        run = await engine.submit(workflow.step("last", "double", after="review"), {"number": 4})
        await engine.settle()
        before, history = await run.get(), await run.history()
        await (engine.restart() if restart else engine.advance(10))
        assert [gate.step for gate in (await engine.list_gates()).items] == ["review"]
        assert (await run.get(), await run.history()) == (before, history)
        assert not engine._leader.hub.runs
        if ending in ("cancel", "deadline"):
            await (run.cancel() if ending == "cancel" else engine.advance(600))
            assert (await engine.finish(run, within=0)).state == "compensated"
        elif ending != "read":
            if ending == "approve":
                await run.approve("review")
            done = await engine.finish(run)
            assert (done.state, done.context["last"]) == ("completed", 8)
            assert done.steps["first"] == before.steps["first"]
            if ending == "time out":
                assert done.steps["review"].ended_at == before.steps["review"].due_at


async def parked(rig, workflow=GATE, count=1, **options):
    engine = rig.engine or await rig.start()
    runs = [await engine.submit(workflow, **options) for _ in range(count)]
    await rig.evict()
    assert not rig.hub.runs
    return runs


@pytest.mark.parametrize("begin_on_disk", [False, True])
async def test_those_who_wait_see_a_run_that_left_and_came_back(rig, begin_on_disk):
    engine = await rig.start()
    run = await engine.submit(GATE)
    if begin_on_disk:
        await rig.evict()
    seen = len(await run.history())
    waits = asyncio.gather(run.wait(), rig.leader.service().history(run.id, seen, wait=60))
    await until(lambda: rig.hub.endings.waiting and rig.hub.changes.waiting)
    await rig.evict()
    assert not rig.hub.runs
    await run.approve("go")
    view, events = await waits
    assert view.state == (await run.get()).state == "completed"
    assert [event.state for event in events] == ["approved", "completed", "completed"]


async def test_a_read_that_a_decision_overtakes_leaves_no_stale_copy(rig, monkeypatch):
    (run,) = await parked(rig, Workflow("two").gate("go").gate("again", after="go"))
    slow, select = Valve(), rig.store.select

    async def slow_to_give_facts(query):
        rows = await select(query)
        if query.table is RUN_FACTS:
            await slow.pass_through()
        return rows

    monkeypatch.setattr(rig.store, "select", slow_to_give_facts)
    slow.shut()
    read = asyncio.ensure_future(run.get())
    await slow.entered()
    await run.approve("go")
    await rig.hub.journal.checkpointed()
    rig.hub.journal.evictor.evict_all()
    slow.open()
    await read
    await rig.hub.journal.checkpointed()
    rig.hub.runs.evict_unused()
    rig.hub.runs.evict_unused()
    assert (await run.get()).steps["again"].state == "waiting_approval"


async def test_decisions_that_race_for_a_parked_run_are_taken_once(rig):
    (run,) = await parked(rig)
    answers = await asyncio.gather(*[run.approve("go") for _ in range(5)], return_exceptions=True)
    assert sorted(isinstance(answer, Conflict) for answer in answers) == [False, True, True, True, True]


async def test_a_run_that_is_loaded_and_left_unchanged_leaves_again(rig):
    (run,) = await parked(rig)
    with pytest.raises(NotFound):
        await run.approve("misspelt")
    with pytest.raises(NotFound):
        await rig.leader.service("other").cancel_run(run.id)
    await rig.evict()
    assert not rig.hub.runs
    assert (await run.get()).state == "running"


async def test_a_large_run_is_not_looked_through_at_each_step_but_parks_once_quiet(rig, monkeypatch):
    looks, parked_until = [], parking.parked_until
    monkeypatch.setattr(parking, "parked_until", lambda turn: looks.append(turn) or parked_until(turn))
    engine, workflow = await rig.start(), Workflow("large")
    for number in range(100):
        workflow = workflow.gate(f"gate{number}", timeout=60 + number)
    run = await engine.submit(workflow)
    for number in range(50):
        await run.approve(f"gate{number}")
    for _ in range(2):
        await rig.evict()
    assert (len(looks), len(rig.hub.runs)) == (1, 0)
    await rig.advance(110 - 12)
    assert "gate50" in (await run.get()).error


async def test_retention_deletes_a_finished_run_that_a_late_command_loaded(rig):
    engine = await rig.start(retention=60)
    (run,) = await parked(rig)
    await run.approve("go")
    await rig.evict()
    await rig.advance(53)
    with pytest.raises(Conflict):
        await run.cancel()
    await rig.advance(1)
    for _ in range(4):
        await rig.evict()
    assert not (await engine.list_runs()).items


async def test_a_run_that_wakes_soon_stays_and_a_later_one_is_read_ahead(rig):
    engine = await rig.start()
    soon, later = [await engine.submit(Workflow("nap").sleep("nap", seconds)) for seconds in (7, 60)]
    await rig.evict()
    assert list(rig.hub.runs) == [soon.id]
    await rig.advance(52)
    assert later.id in rig.hub.runs
    assert (await later.get()).state == "running"
    await rig.advance(2)
    assert (await later.get()).ended_at.timestamp() == START + 60


async def test_timers_that_come_due_together_are_read_a_page_at_a_time(rig, monkeypatch):
    monkeypatch.setattr(loader, "RUNS_PER_READ", 3)
    monkeypatch.setattr(waker, "PAGES_AHEAD", 2)
    await parked(rig, Workflow("nap").sleep("nap", 60), 20)
    await rig.advance(52)
    assert len(rig.hub.runs) == 6
    before = len(rig.store.batches)
    await rig.advance(2)
    assert len(rig.store.batches) - before >= 5
    assert (await rig.engine.stats()).runs == {"completed": 20}


async def test_a_decision_does_not_beat_a_timeout_that_a_new_leader_has_yet_to_reach(rig, monkeypatch):
    (run,) = await parked(rig, Workflow("gate").gate("go", timeout=60))
    await rig.engine.close()
    rig.clock.advance(100)
    monkeypatch.setattr(waker, "PAGES_AT_RECOVERY", 0)
    monkeypatch.setattr(waker.Waker, "_time_is_up", lambda self: None)
    engine = await rig.start()
    with pytest.raises(Conflict, match="already rejected by timeout"):
        await engine.run(run.id).approve("go")


async def test_a_timer_set_after_the_clock_stepped_back_still_fires(rig):
    nap = Workflow("nap").sleep("nap", 60)
    await parked(rig, nap)
    await rig.advance(60)
    rig.clock.now = lambda: rig.clock.time - 1000
    await rig.evict()
    (run,) = await parked(rig, nap)
    await rig.advance(60)
    assert (await run.get()).state == "completed"


async def test_timers_are_read_again_after_an_outage(rig, monkeypatch):
    (run,) = await parked(rig, Workflow("nap").sleep("nap", 60))

    async def down(query):
        raise StoreUnavailable("the connection was lost")

    with monkeypatch.context() as patch:
        patch.setattr(rig.store, "select", down)
        await rig.advance(60)
    await rig.advance(1)
    assert (await run.get()).state == "completed"


async def test_a_schedule_skips_while_its_last_run_is_parked(app):
    async with TestEngine(app) as engine:
        await engine.create_schedule("each", "* * * * *", GATE, overlap="skip")
        await engine.advance(300)
        (only,) = (await engine.list_runs()).items
        await engine.run(only.id).approve("go")
        await engine.advance(300)
        assert len((await engine.list_runs()).items) == 2


@pytest.mark.parametrize("oldest_first", [False, True])
async def test_gates_are_paged_whether_their_runs_are_in_memory_or_not(rig, monkeypatch, oldest_first):
    monkeypatch.setattr(loader, "RUNS_PER_READ", 2)
    pair = Workflow("pair").gate("a").gate("b")
    runs = await parked(rig, pair, 3)
    engine = rig.engine
    runs += [await engine.submit(pair) for _ in range(2)]
    await runs[1].approve("a")
    wanted = [(run.id, step) for run in runs for step in "ab" if (run, step) != (runs[1], "a")]
    wanted = wanted if oldest_first else wanted[::-1]

    async def listed(**paging):
        page = await engine.list_gates(oldest_first=oldest_first, include_total=True, **paging)
        return [(gate.run_id, gate.step) for gate in page.items], page

    for offset in range(11):
        gates, page = await listed(limit=3, offset=offset)
        assert (gates, page.total, bool(page.next_cursor)) == (wanted[offset : offset + 3], 9, offset < 6)
        if page.next_cursor:
            assert (await listed(limit=3, cursor=page.next_cursor))[0] == wanted[offset + 3 : offset + 6]
    gates, page = await listed(created_after=datetime.fromtimestamp(START + 1, UTC))
    assert (len(gates), page.total) == (4, 4)


async def test_runs_that_were_never_parked_are_loaded_behind_a_leader_that_serves(location, monkeypatch):
    async with Engine(location) as engine:
        runs = await asyncio.gather(*[engine.submit(GATE) for _ in range(12)])
    assert await execute(location, "UPDATE runs SET wake_at = NULL, gates = NULL") == 12
    await execute(location, "UPDATE counts SET total = 0")
    monkeypatch.setattr(loader, "RUNS_PER_READ", 2)
    monkeypatch.setattr(waker, "PAGES_AT_RECOVERY", 1)
    async with Engine(location) as engine:
        await engine.run(runs[-1].id).approve("go")
        gates = await engine.list_gates(include_total=True)
        assert (len(gates.items), gates.total) == (11, 11)
        assert not await engine._leader.hub.reader.count_rows(
            Query(RUNS, [("ended_at", "null", True), ("wake_at", "null", True)])
        )
    async with Engine(location) as engine:
        await spin()
        assert not engine._leader.hub.runs


async def test_a_damaged_parked_run_fails_only_the_calls_that_need_it(location):
    async with Engine(location) as engine:
        ids = [(await engine.submit(GATE)).id for _ in range(4)]
    assert await execute(location, f"DELETE FROM run_facts WHERE id LIKE '{ids[1]}%'")
    async with Engine(location) as engine:
        calls = [engine.run(id).approve("go") for id in ids]
        _, damaged, *_ = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(damaged, StoreError)
        assert f"run {ids[1]} has lost the facts" in str(damaged)
        assert (await engine.stats()).runs == {"completed": 3, "running": 1}
