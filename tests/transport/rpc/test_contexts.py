"""A remote handler sees what a local one would, and what several jobs share crosses the network once."""

import asyncio
from hashlib import sha256

import pytest
from callboard import App, Context, Engine, Limits, NonRetryable, Workflow
from callboard.workflow.values import tags

from tests.behaviour.stage import PATIENCE, finish, finish_job

LARGE = "x" * 200_000

app = App()


@pytest.fixture(autouse=True)
def nothing_stored_apart(monkeypatch):
    """A large value stands here for what stays in a context: many small results, or a gathered list."""
    monkeypatch.setattr(tags, "LARGE_BYTES", 10**7)


@app.task
async def everything(*, ctx: Context):
    return len(ctx.context)


@app.task
async def named(item: int, shared: str):
    return len(shared)


@app.task
async def from_parent(_parent: dict):
    return len(_parent["shared"])


@app.task
async def nothing():
    return "y" * 100


async def moved(rig, workflow, context):
    before = rig.relay.bytes
    view = await finish(rig.engine, workflow, context)
    assert view.state == "completed", view.error
    return rig.relay.bytes - before, view.context


async def test_a_fan_out_moves_bytes_in_proportion_to_its_items(rig):
    await rig.worker(app, concurrency=20)
    workflow = Workflow("w").fan_out("each", everything, items_from="items")
    small, _ = await moved(rig, workflow, {"items": ["i" * 100] * 1000})
    large, context = await moved(rig, workflow, {"items": ["i" * 100] * 2000})
    assert context["each"]["results"] == [1] * 2000
    assert 1.7 < large / small < 2.3
    assert large / 2000 < 1500


@pytest.mark.parametrize(
    "each", [named, Workflow("child").step("a", from_parent), Workflow("child").step("a", everything)]
)
async def test_a_large_value_is_sent_once_for_all_the_items(rig, each):
    await rig.worker(app, concurrency=10)
    workflow = Workflow("w").fan_out("each", each, items_from="items")
    size, _ = await moved(rig, workflow, {"items": list(range(50)), "shared": LARGE})
    assert len(LARGE) < size < 1.5 * len(LARGE)


async def test_a_chain_is_sent_only_what_is_new_and_only_what_its_handlers_read(rig):
    @(local := App()).task
    async def grow(ctx: Context):
        return ["z" * 3000, len(ctx.context)]

    await rig.worker(local)
    await rig.worker(app)
    growing, blind = Workflow("growing"), Workflow("blind")
    for number in range(40):
        growing.step(f"s{number}", grow, after=[f"s{number - 1}"] if number else [])
    size, context = await moved(rig, growing, {})
    assert [value[1] for value in context.values()] == list(range(40))
    assert size < 40 * 3000 * 3
    size, _ = await moved(rig, blind.step("a", nothing), {"shared": LARGE})
    assert size < 10_000


async def test_what_a_chain_adds_to_its_context_comes_with_the_next_job(rig):
    rig.relay.records = True
    await rig.worker(app)
    workflow = Workflow("w")
    for number in range(20):
        workflow.step(f"s{number}", everything, after=[f"s{number - 1}"] if number else [])
    _, context = await moved(rig, workflow, {"shared": LARGE})
    assert [context[f"s{number}"] for number in range(20)] == list(range(1, 21))
    assert rig.relay.sent.count(b'"read_context"') == 1


async def test_claims_that_overlap_each_extend_a_context_once(rig):
    @(local := App()).task
    async def follow(before: str, turns: int, ctx: Context):
        for _ in range(turns):
            await asyncio.sleep(0)
        return ctx.context[before] + 1

    await rig.worker(local)
    workflow = Workflow("w")
    for number in range(200):
        before = f"s{number - 10}" if number >= 10 else "start"
        payload = {"before": before, "turns": number % 10 * 3}
        workflow.step(f"s{number}", follow, after=[before] if number >= 10 else [], payload=payload)
    _, context = await moved(rig, workflow, {"start": 0, "shared": LARGE})
    assert [context[f"s{number}"] for number in range(200)] == [number // 10 + 1 for number in range(200)]


async def test_a_context_past_the_limit_fails_only_the_jobs_that_can_read_it(unstarted):
    rig = await unstarted.start(limits=Limits(remote_context_bytes=100_000))
    await rig.worker(app)
    workflow = Workflow("w").step("blind", nothing).step("all", everything, on_failure="continue")
    view = await finish(rig.engine, workflow, {"shared": LARGE})
    assert (view.steps["blind"].state, view.steps["all"].attempts) == ("completed", 1)
    assert "remote_context_bytes" in view.steps["all"].error


async def test_a_remote_handler_sees_what_a_local_one_does_through_children_caches_and_retries(rig):
    own, seen, state = App(), [], {}

    def note(step, value):
        seen.append((step, sha256(repr(value).encode()).hexdigest()))

    @own.task
    async def look(*, ctx: Context):
        note(ctx.step, sorted(ctx.context.items(), key=lambda pair: pair[0]))
        if ctx.step == "last" and state["round"] == 1:
            raise NonRetryable
        return f"{ctx.step} {state['round']} " * 400

    @own.task
    async def pick(first: str, own_value: str):
        note("pick", (first, own_value))

    grandchild = Workflow("grandchild").step("deep", look)
    child = Workflow("child").step("inner", look).sub_workflow("below", grandchild, after="inner")
    workflow = (
        Workflow("w")
        .step("first", look, compensate=look)
        .step("pick", pick, after="first")
        .fan_out("each", child, items_from="items", after="pick")
        .step("last", look, after="each")
    )
    apart = (
        Workflow("apart")
        .step("first", look)
        .step("other", look)
        .step("cached", look, after="first", cache=True)
    )

    async def play(engine):
        seen.clear()
        state["round"] = 1
        run = await engine.submit(workflow, {"items": [1, 2], "own_value": "o" * 2000})
        assert (await run.wait(PATIENCE)).state == "compensated"
        state["round"] = 2
        (letter,) = (await engine.list_dead_letters()).items
        assert (await (await engine.replay_dead_letter(letter.id)).wait(PATIENCE)).state == "completed"
        await run.retry()
        assert (await run.wait(PATIENCE)).state == "completed"
        await finish(engine, apart, {"own_value": "p" * 2000})
        assert (await finish_job(engine, look)).state == "completed"
        return sorted(seen, key=repr)

    await rig.worker(own)
    async with Engine(":memory:", own) as local:
        assert await play(rig.engine) == await play(local)
