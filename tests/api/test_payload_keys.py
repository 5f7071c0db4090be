"""Given a decorated task, a payload that it could not use is refused where it is written."""

import dataclasses

import pytest
from callboard import App, Context, InvalidInput, Workflow, WorkflowError
from callboard.testing import TestEngine, make_context

app = App()


@app.task
async def refund(order: int, dry_run: bool = False):
    return "dry run" if dry_run else "refunded"


@app.task
async def with_context(order: int, ctx: Context, dry_run: bool = False, line1: str = ""):
    return ctx.payload


@app.task
async def with_keywords(order: int, dry_run: bool = False, **more):
    return more


@app.task
async def search(created_at=None, **filters):
    return filters


@app.task
async def undo(result, reason: str = "", notify: bool = True): ...


@app.task(max_retries=0)
async def relay(payload: dict, ctx: Context):
    await ctx.enqueue(refund, payload)


@dataclasses.dataclass
class Misspelt:
    order: int
    dryrun: bool


TYPO = "no parameter 'dryrun'; did you mean 'dry_run'"


@pytest.mark.parametrize(
    ("task", "payload", "args", "cause"),
    [
        (refund, {"order": 1, "dryrun": True}, None, TYPO),
        (refund, Misspelt(1, True), None, TYPO),
        (refund, {"order": 1, "simulate": True}, None, "no parameter 'simulate'"),
        (refund, {"ordr": 1}, None, "did you mean 'order'"),
        (refund, None, None, "needs 'order' in its payload"),
        (refund, {"order": 1}, [2], "given 'order' twice"),
        (refund, None, [1, True, 3], "takes 2 by position, but is given 3"),
        (with_context, {"order": 1, "dryrun": True}, None, TYPO),
        (with_context, {"note": 1}, None, "needs 'order'"),
        (with_keywords, {"order": 1, "dryrun": True}, None, TYPO),
        (search, {"craeted_at": 1}, None, "did you mean 'created_at'"),
        (search, {"createAt": 1}, None, "did you mean 'created_at'"),
    ],
)
async def test_every_way_of_making_a_job_refuses_it(task, payload, args, cause):
    async with TestEngine(app) as engine:
        with pytest.raises(InvalidInput, match=cause):
            await engine.enqueue(task, payload, args=args)
        with pytest.raises(InvalidInput, match=cause):
            await engine.enqueue_many(task, [payload], args=args)
        with pytest.raises(InvalidInput, match=cause):
            await engine.create_schedule("s", "@daily", task, payload=payload, args=args)
        assert not (await engine.list_jobs()).items
    with pytest.raises(InvalidInput, match=cause):
        App().schedule("s", "@daily", task, payload=payload, args=args)
    with pytest.raises(InvalidInput, match=cause):
        make_context().enqueue_blocking(task, payload, args=args)


async def test_one_bad_payload_stops_a_batch_and_a_handler_is_told_too():
    async with TestEngine(app) as engine:
        with pytest.raises(InvalidInput, match=rf"payloads\[1\]: .*{TYPO}"):
            await engine.enqueue_many(refund, [{"order": 1}, {"order": 2, "dryrun": True}])
        view = await engine.finish(await engine.enqueue(relay, {"payload": {"order": 1, "dryrun": True}}))
        assert TYPO in view.error
        assert engine.calls_to(refund) == []


@pytest.mark.parametrize(
    ("task", "payload", "args", "result"),
    [
        (refund, {"dry_run": True}, [1], "dry run"),
        ("refund", {"order": 1, "note": "by name, nothing is checked"}, None, "refunded"),
        (with_context, {"note": 1, "line2": "b"}, [1], {"note": 1, "line2": "b"}),
        (with_keywords, {"order": 1, "dry_run": True, "dryrun": 2}, None, {"dryrun": 2}),
        (search, {"created_after": 1}, None, {"created_after": 1}),
    ],
)
async def test_what_the_task_can_read_is_accepted(task, payload, args, result):
    async with TestEngine(app) as engine:
        assert (await engine.finish(await engine.enqueue(task, payload, args=args))).result == result


@pytest.mark.parametrize(
    ("task", "options", "cause"),
    [
        (refund, {"payload": {"simulate": True}}, "no parameter 'simulate'"),
        (refund, {"payload": {"order": 1}, "args": [2]}, "'order' by position and in the payload"),
        (with_context, {"payload": {"dryrun": True}}, TYPO),
        (refund, {"payload": {"dryrun": True}, "compensate": "by_name"}, TYPO),
        (refund, {"payload": {"notfy": False}, "compensate": undo}, "did you mean 'notify'"),
        (refund, {"payload": {"reason": "late"}, "compensate": undo}, None),
        (refund, {"payload": {"reason": "late"}, "compensate": "by_name"}, None),
        (with_context, {"payload": {"note": 1}}, None),
    ],
)
def test_a_steps_payload_is_checked_against_its_task_and_compensator(task, options, cause):
    workflow = Workflow("w").step("s", task, **options)
    if cause is None:
        assert workflow.build().steps
    else:
        with pytest.raises(WorkflowError, match=cause):
            workflow.build()


@pytest.mark.parametrize("key", ["dryrun", "dryRun", "dry-run"])
async def test_a_runs_context_may_hold_anything_but_another_spelling_of_a_parameter(key):
    workflow = Workflow("w").step("refund", refund)
    async with TestEngine(app) as engine:
        with pytest.raises(InvalidInput, match=f"has '{key}'.*did you mean 'dry_run'"):
            await engine.submit(workflow, {"order": 1, key: True})
        run = await engine.submit(workflow, {"order": 1, "dry_run": True, key: 1, "note": 2})
        assert (await engine.finish(run)).context["refund"] == "dry run"
        await engine.submit(workflow.gate("ask", when={"path": key}), {"order": 1, key: True})
