"""Corners of the rules that random workflows reach too seldom to guard them."""

import json
from unittest.mock import patch

import pytest
from callboard import Workflow, at
from callboard.actors.contract.requests import Decision
from callboard.workflow.size_limits import DEFAULT_LIMITS
from callboard.workflow.state import context
from callboard.workflow.values import codec

from tests.model.rig import Rig


@pytest.fixture
async def rig():
    async with Rig() as rig:
        yield rig


async def claim(rig):
    await rig.settle()
    return {delivery.task: delivery for delivery in await rig.claim()}


async def work(rig, **endings):
    """Ends jobs until there are none, and gives their deliveries. A task that is not named completes."""
    seen = []
    await rig.settle()
    while deliveries := await rig.claim():
        seen += deliveries
        await rig.report(*[(each, endings.get(each.task, "completed"), each.task) for each in deliveries])
        await rig.settle()
    return seen


async def states(rig, run_id):
    await rig.settle()
    view = await rig.service.get_run(run_id)
    return view.state, {name: step.state for name, step in view.steps.items()}


@pytest.mark.parametrize("restart", [False, True])
async def test_a_cached_steps_compensator_sees_the_whole_context(rig, restart):
    saga = Workflow("w").step("a", "a", cache=True, compensate="undo").step("b", "b", after="a")
    await rig.submit(saga)
    await rig.report(((await claim(rig))["a"], "completed", 7))
    await rig.report(((await claim(rig))["b"], "refused"))
    if restart:
        await rig.crash()
        await rig.start()
    undo = (await claim(rig))["undo"]
    assert undo.context.get("a") == "7"
    assert json.loads(await rig.service.get_job_context(undo.job_id)) == {"a": 7}


async def test_cache_keys_do_not_depend_on_the_order_in_which_steps_ended(rig):
    pair = Workflow("pair").step("a", "a").step("b", "b")
    child = Workflow("child").step("reads_parent", "reads_parent", cache=True)
    workflow = (
        Workflow("w")
        .sub_workflow("pair", pair)
        .step("reads_child", "reads_child", after="pair", cache=True)
        .step("c", "c")
        .sub_workflow("child", child, after=["reads_child", "c"])
    )
    ran = []
    for order in ("cab", "bac"):
        await rig.submit(workflow)
        deliveries = await claim(rig)
        for task in order:
            await rig.report((deliveries[task], "completed", task))
            ran.append([each.task for each in await work(rig)])
    assert ran == [[], [], ["reads_child", "reads_parent"], [], [], []]


@pytest.mark.parametrize(
    "child",
    [
        Workflow("cached").step("s", "s", cache=True),
        Workflow("when").step("s", "s", when=at("_parent.files.0").exists()),
        Workflow("fan").fan_out("s", "s", items_from="_parent.sizes"),
    ],
    ids=lambda child: child.name,
)
async def test_a_fan_outs_children_do_not_each_read_the_whole_array(rig, child):
    with (
        patch.object(context, "decode", wraps=codec.decode) as decoded,
        patch.object(context, "join_object", wraps=codec.join_object) as joined,
    ):
        await rig.submit(
            Workflow("w").fan_out("f", child, items_from="files"), {"files": [*range(20)], "sizes": [1]}
        )
        assert len(await work(rig)) == 20
    assert decoded.call_count + joined.call_count <= 2


async def test_a_fan_out_that_is_stopped_after_an_item_failed_is_cancelled(rig):
    workflow = (
        Workflow("w")
        .fan_out("f", "item", items_from="items", on_failure="continue")
        .step("alarm", "alarm", after="f", condition="on_failure")
        .step("other", "other")
    )
    run_id = await rig.submit(workflow, {"items": [1, 2]})
    deliveries = await claim(rig)
    await rig.report((deliveries["item"], "refused"))
    await rig.report((deliveries["other"], "refused"))
    assert await states(rig, run_id) == ("failed", {"f": "cancelled", "alarm": "skipped", "other": "failed"})


async def test_a_run_whose_rollback_was_declined_never_says_that_it_was_undone(rig):
    child = Workflow("child").step("b", "b", compensate="undo_b").step("c", "c", after="b")
    saga = Workflow("w").step("a", "a", compensate="undo_a").sub_workflow("child", child, after="a")
    run_id = await rig.submit(saga)
    for task, ending in [("a", "completed"), ("b", "completed"), ("c", "refused")]:
        await rig.report(((await claim(rig))[task], ending))
    await rig.service.cancel_run(run_id, compensate=False)
    await work(rig, undo_b="refused")
    assert (await states(rig, run_id))[0] == "compensation_failed"
    await rig.service.retry_run(run_id)
    assert [each.task for each in await work(rig)] == ["undo_b"]
    assert await states(rig, run_id) == ("cancelled", {"a": "completed", "child": "failed"})


async def test_an_outcome_stays_unknown_across_a_retry_until_the_step_completes(rig):
    run_id = await rig.submit(Workflow("w").step("a", "a", max_retries=0))
    unknown = []
    for ending in ("timed_out", "refused", "completed"):
        await work(rig, a=ending)
        unknown.append((await rig.service.get_run(run_id)).outcome_unknown)
        if ending != "completed":
            await rig.service.retry_run(run_id)
    assert unknown == [["a"], ["a"], []]


@pytest.mark.parametrize("each", ["item", Workflow("child").step("item", "item")], ids=["task", "child"])
async def test_an_items_key_follows_its_element_when_a_retry_changes_the_array(rig, each):
    workflow = (
        Workflow("w")
        .step("a", "a", on_failure="continue")
        .step("list", "list", after="a", condition="always")
        .fan_out("f", each, after="list", on_failure="continue")
    )
    run_id = await rig.submit(workflow)
    keys = []
    for array in (["kept", "old"], ["kept", "new"]):
        await rig.report(((await claim(rig))["a"], "refused"))
        await rig.report(((await claim(rig))["list"], "completed", array))
        keys.append([delivery.idempotency_key for delivery in await work(rig, item="refused")])
        await rig.service.retry_run(run_id)
    assert keys[0][0] == keys[1][0]
    assert keys[0][1] != keys[1][1]


async def test_a_step_that_is_owed_an_undo_runs_again_though_its_result_is_cached(rig):
    workflow = Workflow("w").step("a", "a", cache=True, compensate="undo", compensate_failed=True)
    run_id = await rig.submit(workflow)
    started = (await claim(rig))["a"]
    await rig.service.cancel_run(run_id, compensate=False)
    await rig.report((started, "failed"))
    await rig.submit(workflow)
    await work(rig)
    await rig.service.retry_run(run_id)
    assert [each.idempotency_key for each in await work(rig)] == [started.idempotency_key]


async def test_items_that_chained_fan_outs_nest_too_deeply_fail_the_step_with_the_cause(rig):
    child = Workflow("child").step("s", "s")
    workflow = Workflow("w").fan_out("f0", child, items_from="items")
    for number in range(1, 300):
        workflow.fan_out(f"f{number}", child, after=f"f{number - 1}")
    run_id = await rig.submit(workflow, {"items": [1]})
    await work(rig)
    view = await rig.service.get_run(run_id)
    assert view.state == "failed"
    assert "nested too deeply" in view.error and "value_depth" in view.error


async def test_a_runs_error_is_cut_to_the_limit_with_the_steps_name_in_it(rig):
    run_id = await rig.submit(Workflow("w").gate("review"))
    await rig.service.decide(run_id, "review", Decision(False, reason="x" * DEFAULT_LIMITS.error_bytes))
    error = (await rig.service.get_run(run_id)).error
    assert error.startswith("step 'review' failed") and len(error) <= DEFAULT_LIMITS.error_bytes


SAGA = Workflow("saga").step("charge", "charge", compensate="refund")


@pytest.mark.parametrize(
    "workflow", [SAGA, Workflow("w").sub_workflow("child", SAGA)], ids=["own", "child's"]
)
@pytest.mark.parametrize("lost_first", [False, True])
async def test_a_lost_step_that_would_never_be_undone_does_not_start_again(rig, workflow, lost_first):
    run_id = await rig.submit(workflow)
    started = (await claim(rig))["charge"]
    if lost_first:
        await rig.report((started, "lost"))
    await rig.service.cancel_run(run_id, compensate=False)
    await rig.crash()
    await rig.start()
    assert await work(rig) == []
    assert (await states(rig, run_id))[0] == "cancelled"
    assert (await rig.service.get_run(started.run_id)).outcome_unknown == ["charge"]


@pytest.mark.parametrize("paused_after", [False, True])
async def test_a_crash_in_a_cancel_ends_the_pauses_from_before_it_and_no_others(rig, paused_after):
    run_id = await rig.submit(Workflow("w").fan_out("f", SAGA, items_from="items"), {"items": [*range(9)]})
    await rig.settle()
    last = max(delivery.run_id for delivery in await rig.claim())
    await rig.service.cancel_run(last)
    await rig.service.pause_run(last)
    images = []
    rig.store.after_commit = lambda _: images.append(rig.store.image())
    with rig.one_stop_per_batch():
        await rig.service.cancel_run(run_id)
        await rig.settle()
    if paused_after:
        await rig.service.pause_run(last)
    await rig.crash()
    if not paused_after:
        rig.store.load(images[0])
    await rig.start(worker_died=False)
    assert (await states(rig, last))[0] == ("paused" if paused_after else "running")
