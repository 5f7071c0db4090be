"""Dependencies, the context, failure policies and conditions."""

import asyncio
from datetime import UTC, datetime
from decimal import Decimal

from callboard import Context, Workflow, at
from pydantic import BaseModel

from tests.behaviour.stage import PATIENCE, entered, finish, states


class Order(BaseModel):
    id: int
    total: Decimal
    placed_at: datetime


def diamond(**left):
    return (
        Workflow("diamond")
        .step("top", "work")
        .step("left", "work", after="top", **left)
        .step("right", "work", after="top")
        .step("join", "work", after=["left", "right"])
    )


async def test_branches_run_side_by_side_and_their_join_waits_for_both(engine, stage):
    stage.hold("left", "right")
    run = await engine.submit(diamond(), {"order": 7}, metadata={"team": "shop"})
    await stage.reached("left", "right")
    stage.release("left")
    view = await entered(run, "left", "completed")
    assert states(view) == {"top": "completed", "left": "completed", "right": "running", "join": "pending"}
    stage.release("right")
    view = await run.wait(PATIENCE)
    assert (view.state, view.status, view.error) == ("completed", "completed", None)
    assert (view.name, view.version, view.metadata) == ("diamond", 1, {"team": "shop"})
    assert view.context == {"order": 7} | {name: f"{name} done" for name in ("top", "left", "right", "join")}
    assert sorted(stage.calls) == ["join", "left", "right", "top"]


async def test_parameters_are_filled_by_name_and_rebuilt_by_type_also_after_a_restart(app, start):
    seen = []

    @app.task
    async def validate_order(order_id: int) -> Order:
        return Order(id=order_id, total=Decimal("19.90"), placed_at=datetime(2026, 1, 2, tzinfo=UTC))

    @app.task
    def charge(fee: int, validate: Order, currency: str, note: str = "none"):
        seen.append(validate)
        return [fee, validate.total, currency, note]

    workflow = (
        Workflow("order")
        .step("validate", validate_order)
        .gate("wait", after="validate")
        .step("charge", charge, after="wait", args=[2], payload={"currency": "EUR"})
    )
    run = await (await start()).submit(workflow, {"order_id": 123, "currency": "USD"})
    await entered(run, "wait", "waiting_approval")
    run = (await start()).run(run.id)
    await run.approve("wait")
    view = await run.wait(PATIENCE)
    assert view.context["validate"] == {"id": 123, "total": "19.90", "placed_at": "2026-01-02T00:00:00Z"}
    assert view.context["charge"] == [2, "19.90", "EUR", "none"]
    assert seen == [Order(id=123, total=Decimal("19.90"), placed_at=datetime(2026, 1, 2, tzinfo=UTC))]


async def test_every_attempt_sees_its_own_copy_of_the_context_as_it_was_at_first(app, start, stage):
    seen, sibling_done = [], asyncio.Event()

    @app.task(retry_delay=0)
    async def look(basket: list, ctx: Context):
        seen.append((list(basket), sorted(ctx.context)))
        basket.append("spoiled")
        await sibling_done.wait()
        if ctx.attempt == 1:
            raise OSError("once more")

    workflow = Workflow("w").step("look", look).step("sibling", "work")
    run = await (await start()).submit(workflow, {"basket": ["tea"]})
    await entered(run, "sibling", "completed")
    sibling_done.set()
    view = await run.wait(PATIENCE)
    assert seen == [(["tea"], ["basket"])] * 2
    assert (view.context["basket"], view.steps["look"].attempts) == (["tea"], 2)


async def test_halt_cancels_the_rest_but_runs_the_clean_up_steps(engine, stage):
    workflow = diamond().step("alert", "work", after="left", condition="on_failure")
    workflow.step("tidy", "work", after="join", condition="always")
    stage.hold("left", "right")
    stage.broken.add("left")
    run = await engine.submit(workflow)
    await stage.reached("left", "right")
    stage.release("left")
    view = await run.wait(PATIENCE)
    await stage.interrupted("right")
    assert (view.state, view.error) == ("failed", "step 'left' failed: NonRetryable: left broke")
    assert states(view) == {
        "top": "completed",
        "left": "failed",
        "right": "cancelled",
        "join": "cancelled",
        "alert": "completed",
        "tidy": "completed",
    }
    assert view.steps["right"].reason == "halt"
    assert (await engine.job(view.steps["right"].job_id).get()).state == "cancelled"


async def test_skip_drops_the_dependants_and_continue_runs_them(engine, stage):
    stage.broken.add("left")
    skipped = await finish(engine, diamond(on_failure="skip"))
    continued = await finish(engine, diamond(on_failure="continue"))
    assert list(states(skipped).values()) == ["completed", "skipped", "completed", "skipped"]
    assert list(states(continued).values()) == ["completed", "failed", "completed", "completed"]
    for view in (skipped, continued):
        assert (view.state, view.status) == ("completed_with_failures", "partially_failed")
        assert view.steps["left"].error == "NonRetryable: left broke"
        assert "left" not in view.context

    everything_failed = await finish(engine, Workflow("w").step("left", "work", on_failure="continue"))
    assert everything_failed.state == "failed"


async def test_an_unmet_condition_cascades_and_a_false_when_lets_the_arms_rejoin(engine):
    workflow = (
        Workflow("w")
        .step("first", "work")
        .step("alert", "work", after="first", condition="on_failure")
        .step("page", "work", after="alert")
        .step("large", "work", after="first", when=at("total").gte(100))
        .step("small", "work", after="first", when=~at("total").gte(100))
        .step("ship", "work", after=["large", "small"])
    )
    view = await finish(engine, workflow, {"total": 100.0})
    assert view.state == "completed"
    assert {name: step.reason for name, step in view.steps.items() if step.state != "completed"} == {
        "alert": "condition",
        "page": "condition",
        "small": "when",
    }
    for context in ({"total": "100"}, {}):
        broken = await finish(engine, workflow, context)
        assert (broken.state, broken.steps["large"].state) == ("failed", "failed")
        assert "total" in broken.steps["large"].error


async def test_a_step_takes_its_queue_from_itself_then_its_task_then_its_run(app, start):
    app.task(name="mail", queue="post")(lambda: None)
    workflow = Workflow("w").step("a", "mail", queue="own").step("b", "mail").step("c", "work")
    engine = await start()
    view = await finish(engine, workflow, queue="of-run")
    queues = [(await engine.job(step.job_id).get()).queue for step in view.steps.values()]
    assert queues == ["own", "post", "of-run"]


async def test_a_repeated_key_gives_the_first_run_at_once_and_after_a_restart(start, stage):
    engine, workflow = await start(), Workflow("w").step("a", "work")
    runs = await asyncio.gather(*[engine.submit(workflow, idempotency_key="order-1") for _ in range(5)])
    assert len({run.id for run in runs}) == 1
    await runs[0].wait(PATIENCE)
    engine = await start()
    assert (await engine.submit(workflow, idempotency_key="order-1")).id == runs[0].id
    assert (await finish(engine, workflow, idempotency_key="order-2")).id != runs[0].id
    assert stage.calls == ["a", "a"]


async def test_a_run_keeps_the_definition_that_it_started_with(start):
    first = await (await start()).submit(Workflow("w").gate("go").step("old", "work", after="go"))
    engine = await start()
    second = await finish(engine, Workflow("w", version=2).step("new", "work"))
    await engine.run(first.id).approve("go")
    view = await engine.run(first.id).wait(PATIENCE)
    assert (view.version, states(view)) == (1, {"go": "completed", "old": "completed"})
    assert (second.version, states(second)) == (2, {"new": "completed"})


async def test_runs_of_one_graph_do_not_see_each_others_values(engine):
    def seeded(secret):
        return Workflow("w", context={"secret": secret}, metadata={"owner": secret}).gate("go")

    await engine.submit(seeded("first"))
    run = await engine.submit(seeded("second"))
    view = await run.get()
    assert (view.context, view.metadata) == ({"secret": "second"}, {"owner": "second"})
    assert "first" not in (await run.definition()).to_json()


async def test_a_workflow_from_json_runs_like_one_from_the_builder(engine):
    view = await finish(engine, Workflow.from_json(diamond().to_json()))
    assert (view.state, view.context["join"]) == ("completed", "join done")


async def test_odd_values_arrive_exactly_and_odd_errors_are_recorded(app, start):
    odd = {"nul\0": "a\0b", "big": 2**53 + 1, "text": "NaN", "wide": "\U0001f3ad\\ud800", "tiny": 5e-324}

    @app.task
    async def echo(value):
        return value

    @app.task(max_retries=0)
    async def complain():
        raise ValueError("nul \0 and half \ud800")

    workflow = Workflow("w").step("echo", echo).step("complain", complain, on_failure="continue")
    id = (await finish(await start(), workflow, {"value": odd})).id
    view = await (await start()).run(id).get()
    assert view.context == {"value": odd, "echo": odd}
    assert view.steps["complain"].error.startswith("ValueError: nul ")


async def test_a_deadline_cancels_every_step_even_while_paused(engine):
    workflow = Workflow("w", timeout=0.1).gate("go").step("tidy", "work", after="go", condition="always")
    run = await engine.submit(workflow)
    await asyncio.gather(run.pause(), return_exceptions=True)  # On a slow machine it has already ended.
    view = await run.wait(PATIENCE)
    assert (view.state, view.error) == ("failed", "workflow timed out after 0.1s")
    assert [(step.state, step.reason) for step in view.steps.values()] == [("cancelled", "deadline")] * 2
