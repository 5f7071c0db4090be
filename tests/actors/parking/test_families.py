"""Parents and children leave memory and come back one by one, and orders reach them wherever they are."""

import asyncio

import pytest
from callboard import Workflow
from callboard.actors.parking import child_orders
from callboard.actors.service import runs as run_calls
from callboard.persistence.store import Deposed

from tests.actors.leader_rig import until

GATED = Workflow("child").gate("go")
WORKING = Workflow("child").step("inner", "t")


@pytest.fixture(autouse=True)
def few_at_a_time(monkeypatch):
    monkeypatch.setattr(child_orders, "ORDERS_PER_BATCH", 2)
    monkeypatch.setattr(run_calls, "CHILDREN_LOADED_FIRST", 0)


async def fan(rig, child, count=12, then_gate=False):
    """The parent's handle, and its children's ids in order."""
    engine, workflow = await rig.start(), Workflow("fan").fan_out("all", child, items_from="n")
    run = await engine.submit(
        workflow.gate("end", after="all") if then_gate else workflow, {"n": [*range(count)]}
    )
    children = await engine.list_runs(parent_id=run.id, oldest_first=True)
    return run, [each.id for each in children.items]


async def park(rig):
    for _ in range(3):
        await rig.evict()
    assert not rig.hub.runs


async def crash(rig):
    rig.store.refusal = Deposed("as a crash")
    await rig.engine.close()
    rig.store.refusal = None
    return await rig.start()


async def story(rig, run_id):
    return [event.state for event in await rig.engine.run(run_id).history() if event.subject == "run"]


async def test_a_decision_loads_one_child_and_its_parent(rig):
    run, children = await fan(rig, GATED)
    await park(rig)
    assert (await rig.engine.run(children[0]).get()).context["_parent"] == {"n": [*range(12)]}
    assert not rig.hub.runs
    await rig.engine.run(children[3]).approve("go")
    assert set(rig.hub.runs) == {run.id, children[3]}
    await park(rig)
    await asyncio.gather(*[rig.engine.run(id).approve("go") for id in children if id != children[3]])
    results = (await run.wait()).context["all"]["results"]
    assert [each["item"] for each in results] == [*range(12)]


async def test_a_grandchilds_timer_wakes_the_runs_above_it(rig):
    engine, workflow = await rig.start(), Workflow("low").sleep("nap", 100)
    for name in ("middle", "top"):
        workflow = Workflow(name).sub_workflow("below", workflow)
    run = await engine.submit(workflow)
    await park(rig)
    await rig.advance(100)
    assert (await run.get()).state == "completed"


async def test_a_command_has_reached_a_small_parked_family_when_it_returns(rig, monkeypatch):
    monkeypatch.undo()
    run, _ = await fan(rig, Workflow("middle").sub_workflow("below", GATED), 3)
    await park(rig)
    await run.cancel()
    assert (await run.get()).state == "cancelled"


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize("child", [GATED, WORKING], ids=["parked", "working"])
@pytest.mark.parametrize("command", ["pause", "cancel"])
async def test_each_child_gets_an_order_once_and_starts_nothing_before_it(rig, command, child, crashes):
    run, children = await fan(rig, child)
    await (park(rig) if child is GATED else rig.settle())
    other = await rig.engine.enqueue("t")
    await getattr(run, command)()
    assert rig.hub.runs[run.id].run.orders
    if crashes:
        await crash(rig)
    assert [each.job_id for each in await rig.claim()] == [other.id]
    await rig.settle()
    wanted = ["running", "paused"] if command == "pause" else ["running", "stopping", "cancelled"]
    assert [await story(rig, id) for id in children] == [wanted] * 12
    if command == "pause":
        await rig.engine.run(run.id).resume()
        await rig.settle()
        assert len(await rig.claim()) == (12 if child is WORKING else 0)
        assert (await rig.engine.stats()).runs == {"running": 13}


async def test_other_work_is_claimed_while_orders_wait_for_the_store(rig):
    engine, workflow = await rig.start(), Workflow("fan").fan_out("all", GATED, items_from="n")
    run = await engine.submit(workflow.step("own", "t"), {"n": [1, 2]})
    other = await engine.enqueue("t")
    await rig.evict()
    rig.store.after_select.shut()
    await run.pause()
    await rig.store.after_select.entered()
    await run.resume()
    assert other.id in [each.job_id for each in await rig.claim()]
    assert rig.hub.runs[run.id].run.orders


async def test_of_the_pauses_and_resumes_still_to_be_sent_only_each_steps_last_is_kept(rig):
    workflow = Workflow("many")
    for number in range(30):
        workflow.sub_workflow(f"s{number}", WORKING)
    run = await (await rig.start()).submit(workflow)
    await rig.settle()
    for command in (run.pause, run.resume, run.pause):
        await command()
    orders = rig.hub.runs[run.id].run.orders
    assert {each["order"] for each in orders} == {"pause"}
    assert len({each["to"] for each in orders}) == len(orders)
    await rig.settle()
    assert (await rig.engine.stats()).runs == {"paused": 31}


async def test_a_child_that_is_resumed_alone_stays_so_whatever_is_still_on_its_way(rig):
    run, children = await fan(rig, WORKING)
    await run.pause()
    await rig.engine.run(children[-1]).resume()
    await crash(rig)
    assert [each.run_id for each in await rig.claim()] == children[-1:]


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize(
    ("command", "task", "state"), [("cancel", "undo", "compensated"), ("retry", "t", "running")]
)
async def test_children_that_have_ended_and_left_memory_get_their_orders(rig, crashes, command, task, state):
    run, children = await fan(rig, Workflow("child").step("inner", "t", compensate="undo"), 5, True)
    await (rig.report(await rig.claim()) if command == "cancel" else run.cancel())
    await park(rig)
    await getattr(run, command)()
    await (crash(rig) if crashes else rig.settle())
    claimed = await rig.claim()
    assert sorted((each.run_id, each.task) for each in claimed) == [(id, task) for id in children]
    await rig.report(claimed)
    await park(rig)
    assert (await rig.engine.run(run.id).get()).state == state


async def test_an_ended_runs_last_orders_survive_a_crash(rig):
    child = Workflow("child").step("inner", "t", compensate="undo", cache=True)
    run, _ = await fan(rig, child, 7, True)
    await rig.report(await rig.claim())
    await park(rig)
    await run.approve("end")
    assert rig.hub.runs[run.id].run.orders
    engine = await crash(rig)
    await until(lambda: rig.hub.idle)
    await park(rig)
    again = await engine.submit(Workflow("fan").fan_out("all", child, items_from="n"), {"n": [*range(7)]})
    assert (await again.wait(timeout=20)).state == "completed"
