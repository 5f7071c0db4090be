"""Fan-outs, gates, sleeps, child runs and the canvas."""

from callboard import Chain, Limits, NonRetryable, Step, Workflow

from tests.behaviour.stage import PATIENCE, conflict, finish, states


def each(**options):
    return Workflow("w").fan_out("each", "work", items_from="items", **options)


def declare_arithmetic(app):
    @app.task
    async def double(number: int):
        if number < 0:
            raise NonRetryable("negative")
        return 2 * number

    @app.task
    async def total(numbers: list):
        return sum(number or 0 for number in numbers)


async def test_a_fan_out_feeds_its_fan_ins_and_the_next_fan_out(app, start):
    declare_arithmetic(app)
    workflow = (
        Workflow("w")
        .fan_out("twice", "double", items_from="order.lines")
        .fan_in("sum", "total", after="twice")
        .fan_out("again", "double", after="twice")
    )
    engine = await start()
    view = await finish(engine, workflow, {"order": {"lines": [1, 2, 3]}})
    assert [view.context[name] for name in ("twice", "sum", "again")] == [
        {"results": [2, 4, 6]},
        12,
        {"results": [4, 8, 12]},
    ]
    empty = await finish(engine, workflow, {"order": {"lines": []}})
    assert (empty.state, empty.context["twice"], empty.context["sum"]) == ("completed", {"results": []}, 0)
    wide = await finish(engine, workflow, {"order": {"lines": list(range(600))}})
    assert wide.context["again"] == {"results": list(range(0, 2400, 4))}


async def test_max_parallel_caps_the_items_and_results_keep_their_order(engine, stage):
    stage.hold("each[0]", "each[1]", "each[2]")
    run = await engine.submit(each(max_parallel=2), {"items": ["a", "b", "c"]})
    await stage.reached("each[0]", "each[1]")
    fan = (await run.get()).steps["each"].fan_out
    assert (fan.total, fan.active, fan.completed) == (3, 2, 0)
    stage.release("each[1]")
    await stage.reached("each[2]")
    stage.release("each[2]", "each[0]")
    view = await run.wait(PATIENCE)
    assert view.context["each"] == {"results": ["each[0] done", "each[1] done", "each[2] done"]}
    assert len({key for keys in stage.keys.values() for key in keys}) == 3


async def test_failed_items_are_tolerated_up_to_a_number(app, start):
    declare_arithmetic(app)
    workflow = Workflow("w").fan_out("each", "double", items_from="items", tolerate=1, on_failure="continue")
    workflow.fan_in("sum", "total", after="each")
    engine = await start()
    one = await finish(engine, workflow, {"items": [1, -1, 3]})
    errors = [{"index": 1, "error": "NonRetryable: negative"}]
    assert (one.state, one.context["each"]) == ("completed", {"results": [2, None, 6], "errors": errors})
    two = await finish(engine, workflow, {"items": [-1, -1, 3]})
    assert states(two) == {"each": "failed", "sum": "skipped"}
    assert two.steps["each"].error == "2 of 3 items failed; item 0: NonRetryable: negative"
    kept = await engine.list_jobs(run_id=two.id, state="completed")
    assert [(job.item, job.result) for job in kept.items] == [(2, 6)]


async def test_under_halt_a_failed_item_cancels_the_rest_and_a_retry_redoes_only_those(engine, stage):
    stage.hold("each[1]", "each[2]")
    stage.broken.add("each[2]")
    run = await engine.submit(each(max_parallel=2), {"items": [0, 1, 2, 3]})
    await stage.reached("each[1]", "each[2]")
    stage.release("each[2]")
    assert (await run.wait(PATIENCE)).state == "failed"
    await stage.interrupted("each[1]")
    stage.release("each[1]")
    stage.broken.clear()
    stage.calls.clear()
    await run.retry()
    assert (await run.wait(PATIENCE)).context["each"] == {"results": [f"each[{n}] done" for n in range(4)]}
    assert sorted(stage.calls) == ["each[1]", "each[2]", "each[3]"]


async def test_a_fan_out_over_no_array_or_past_a_limit_fails_with_the_cause(start, stage):
    engine = await start(limits=Limits(fan_out_items=3))
    for options, context, cause in [
        ({}, {}, "there is nothing to fan out over: the context has no 'items'"),
        ({}, {"items": "abc"}, "cannot fan out over 'items': it is a string, not an array"),
        ({}, {"items": {"a": 1}}, "cannot fan out over 'items': it is an object, not an array"),
        ({}, {"items": None}, "cannot fan out over 'items': it is null, not an array"),
        ({}, {"items": [0] * 4}, "'items' has 4 items, over the limit of 3 (Limits.fan_out_items)"),
        ({"max_items": 1}, {"items": [0, 0]}, "'items' has 2 items, over the limit of 1 (max_items)"),
    ]:
        view = await finish(engine, each(**options), context)
        assert (view.state, view.steps["each"].error) == ("failed", cause)
    assert stage.calls == []


async def test_a_gate_parks_without_a_slot_and_records_its_one_decision(start):
    engine = await start(concurrency=1)
    run = await engine.submit(Workflow("w").gate("review", message="Ship?").step("a", "work", after="review"))
    assert (await finish(engine, Workflow("other").step("b", "work"))).state == "completed"
    gates = [(gate.run_id, gate.step, gate.message) for gate in (await engine.list_gates()).items]
    assert gates == [(run.id, "review", "Ship?")]
    assert await conflict(run.approve("a")) == "not_a_gate"
    await run.approve("review", data={"limit": 5}, by="risk", idempotency_key="click")
    view = await run.wait(PATIENCE)
    assert view.context["review"] == {"approved": True, "by": "risk", "data": {"limit": 5}}
    assert (await engine.list_gates()).items == []

    run = (await start()).run(run.id)
    await run.approve("review", idempotency_key="click")
    assert await conflict(run.approve("review")) == "already_decided"
    assert await conflict(run.reject("review")) == "already_decided"


async def test_an_early_decision_applies_only_when_its_gate_is_reached(engine):
    workflow = Workflow("w").gate("first").gate("second", after="first").gate("third", after="second")
    run = await engine.submit(workflow)
    await run.reject("second", reason="too dear", by="audit")
    assert list(states(await run.get()).values()) == ["waiting_approval", "pending", "pending"]
    await run.approve("first")
    view = await run.wait(PATIENCE)
    assert (view.state, view.error) == ("failed", "step 'second' failed: too dear")
    assert view.steps["second"].decision.by == "audit"
    assert await conflict(run.approve("third")) == "unreachable"


async def test_a_sleep_ends_and_a_gates_timeout_counts_from_when_it_is_reached(engine):
    workflow = (
        Workflow("w")
        .sleep("nap", 0.03)
        .gate("lenient", after="nap", timeout=0.02, on_timeout="approve")
        .gate("strict", after="lenient", timeout=0.02)
    )
    view = await finish(engine, workflow)
    assert states(view) == {"nap": "completed", "lenient": "completed", "strict": "failed"}
    assert view.context["lenient"] == {"approved": True, "by": "timeout", "data": None}
    assert view.steps["strict"].error == "gate timeout"
    for step, least in zip(view.steps.values(), (0.0299, 0.0199, 0.0199), strict=True):
        assert (step.ended_at - step.started_at).total_seconds() >= least


async def test_a_child_sees_its_payload_and_its_parent_and_gives_back_its_context(app, start):
    @app.task
    async def greet(word: str, mark: str, _parent: dict):
        return f"{word} {_parent['who']}{mark}"

    child = Workflow("child", context={"word": "hi", "mark": "!"}).step("line", greet)
    engine = await start()
    view = await finish(
        engine, Workflow("w").sub_workflow("sub", child, payload={"word": "hello"}), {"who": "world"}
    )
    assert view.context["sub"] == {"word": "hello", "mark": "!", "line": "hello world!"}
    inner = await engine.run(view.steps["sub"].child_id).get()
    assert (inner.state, inner.parent_id, inner.parent_step) == ("completed", view.id, "sub")


async def test_a_fan_out_of_children_gives_each_its_item(app, start):
    declare_arithmetic(app)
    child = Workflow("child").step("twice", "double")
    workflow = Workflow("w").fan_out("each", child, items_from="items", item_key="number")
    view = await finish(await start(), workflow, {"items": [5, 6]})
    assert view.context["each"] == {
        "results": [{"number": 5, "_index": 0, "twice": 10}, {"number": 6, "_index": 1, "twice": 12}]
    }


async def test_chains_groups_and_chords_nest(app, start):
    declare_arithmetic(app)
    workflow = (
        Workflow("w")
        .group(Step("a", "work"), Step("b", "work"))
        .chord(
            [Step("one", "double", args=[1]), Chain(Step("c", "work"), Step("two", "double", args=[10]))],
            Step("sum", "total"),
            after=["a", "b"],
        )
    )
    view = await finish(await start(), workflow)
    assert (view.state, view.context["sum"]) == ("completed", 22)
