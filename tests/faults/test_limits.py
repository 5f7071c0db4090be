"""Each limit at its default: exactly at it, and one past. Memory is capped here, and time by pytest."""

import io
import json
import sys
from pathlib import Path

import pytest
from callboard import App, Context, Engine, InvalidInput, Limits, NonRetryable, Workflow
from callboard.workflow.size_limits import MIB
from callboard.workflow.values import tags

from tests.faults.conftest import slow
from tests.transport.rig import served

LIMITS = Limits(value_bytes=4 * MIB)
"""The default for one value is tested by itself, with bytes, since as text it takes gigabytes."""

app = App()


@app.task
async def text(size: int, letter: str = "x"):
    """A result of that many bytes as JSON."""
    count, rest = divmod(size - 2, len(letter.encode()))
    return letter * count + "x" * rest


@app.task
async def nest(depth: int):
    return nested(depth)


@app.task
async def nothing(*_, a=None):
    pass


@app.task
async def complain(size: int):
    raise NonRetryable("x" * (size - len("NonRetryable: ")))


@app.task
async def report_progress(size: int, ctx: Context):
    ctx.progress("x" * (size - 2))


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def resident(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


@pytest.fixture(autouse=True)
def capped_memory(request):
    """By what is resident. orjson reserves many times a text's size, and crashes if an rlimit denies it."""
    if sys.platform != "linux":
        yield
        return
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    yield
    added = (resident("VmHWM") - before) // MIB
    print(f"{request.node.name} added {added} MiB")
    assert added < (4096 if slow.mark in request.node.own_markers else 400)


@pytest.fixture
async def engine(tmp_path):
    async with Engine(tmp_path / "store.db", app, limits=LIMITS) as engine:
        yield engine


async def outcome(engine, task, **payload):
    return await (await engine.enqueue(task, payload)).wait()


async def ending(engine, workflow, context=None):
    run = await (await engine.submit(workflow, context)).wait()
    return run.state, run.error or ""


async def test_the_size_of_a_payload_or_of_a_context_value(engine):
    most = LIMITS.value_bytes
    assert (await outcome(engine, nothing, a="x" * (most - 8))).state == "completed"
    with pytest.raises(InvalidInput, match=f"{most + 1:,} bytes.*value_bytes"):
        await outcome(engine, nothing, a="x" * (most - 7))
    one = Workflow("w").step("s", nothing)
    assert await ending(engine, one, {"a": "x" * (most - 2)}) == ("completed", "")
    with pytest.raises(InvalidInput, match="value_bytes"):
        await engine.submit(one, {"a": "x" * (most - 1)})


@pytest.mark.parametrize(
    ("task", "name", "limit"),
    [(text, "size", "value_bytes"), (nest, "depth", "value_depth")],
)
async def test_the_size_and_depth_of_what_a_handler_gives(engine, task, name, limit):
    most = getattr(LIMITS, limit)
    assert (await outcome(engine, task, **{name: most})).state == "completed"
    over = await outcome(engine, task, **{name: most + 1})
    assert (over.state, len(over.attempts), limit in over.error) == ("failed", 1, True)


@slow
async def test_the_default_size_of_a_value(tmp_path):
    one, most = Workflow("w").step("s", nothing), Limits().value_bytes
    async with Engine(tmp_path / "store.db", app) as engine:
        assert await ending(engine, one, {"a": bytes(most)}) == ("completed", "")
        with pytest.raises(InvalidInput, match="value_bytes"):
            await engine.submit(one, {"a": bytes(most + 1)})


async def test_progress_is_held_to_the_limit_on_what_stays_inline(tmp_path):
    most = Limits().inline_bytes
    async with Engine(tmp_path / "store.db", app) as engine:
        assert (await outcome(engine, report_progress, size=most)).state == "completed"
        over = await outcome(engine, report_progress, size=most + 1)
        assert (over.state, len(over.attempts), "inline_bytes" in over.error) == ("failed", 1, True)


async def test_the_depth_of_a_payload(engine):
    assert (await outcome(engine, nothing, a=nested(99))).payload == {"a": nested(99)}
    with pytest.raises(InvalidInput, match="value_depth"):
        await outcome(engine, nothing, a=nested(100))


async def test_the_length_of_an_error(engine):
    most = LIMITS.error_bytes
    at, over = [(await outcome(engine, complain, size=size)).error for size in (most, most + 1)]
    assert (len(at), "[cut]" in at, len(over) <= most, "[cut]" in over) == (most, False, True, True)


async def test_the_nesting_of_workflows(engine):
    workflow = Workflow("w").step("s", nothing)
    for _ in range(LIMITS.nesting):
        workflow = Workflow("w").sub_workflow("child", workflow)
    assert await ending(engine, workflow) == ("completed", "")
    with pytest.raises(InvalidInput, match="nesting"):
        await engine.submit(Workflow("w").sub_workflow("child", workflow))


async def test_the_sizes_of_a_request_a_batch_and_a_page():
    async with served() as api:
        body = b'{"task_name":"t"}'.ljust(LIMITS.request_bytes)
        assert (await api.send("POST", "jobs", data=io.BytesIO(body))).status == 201
        status, error = (await api.send("POST", "jobs", data=io.BytesIO(body + b" "))).error
        assert (status, "request_bytes" in error) == (413, True)

        jobs = [{"task_name": "t"}] * LIMITS.batch_jobs
        assert (await api.send("POST", "jobs/batch", {"jobs": jobs})).status == 201
        status, error = (await api.send("POST", "jobs/batch", {"jobs": [*jobs, jobs[0]]})).error
        assert (status, "batch_jobs" in error) == (400, True)
        for limit in (LIMITS.page_items, LIMITS.page_items + 1):
            page = await api.engine.list_jobs(limit=limit, include_total=True)
            assert (len(page.items), page.total) == (LIMITS.page_items, 1 + LIMITS.batch_jobs)


def sizes_of(total, limits):
    whole, rest = divmod(total, limits.value_bytes)
    return [limits.value_bytes] * (whole - 1) + (
        [limits.value_bytes - 2, rest + 2] if rest else [limits.value_bytes]
    )


def results_of(total, limits):
    """Steps whose results add up to that many bytes, in letters of two."""
    workflow, names = Workflow("w", limits=limits), []
    for number, size in enumerate(sizes_of(total, limits)):
        names.append(f"s{number}")
        workflow.step(names[-1], text, payload={"size": size, "letter": "é"})
    return workflow, names


def fan_out_of(total, limits):
    workflow = Workflow("w", context={"sizes": sizes_of(total, limits)})
    return workflow.fan_out("each", text, items_from="sizes", payload={"letter": "é"}).fan_in(
        "all", nothing, after="each"
    )


def chord_of(total, limits):
    wire = results_of(total, limits)[0].build().to_wire()
    names = [step["name"] for step in wire["steps"]]
    wire["steps"].append({"name": "all", "task_name": "nothing", "depends_on": names, "gathers": names})
    return Workflow.from_json(json.dumps(wire))


def child_of(total, limits):
    return Workflow("w").sub_workflow("child", results_of(total, limits)[0])


SMALL = Limits(value_bytes=1000, gathered_bytes=4000)
SCALES = pytest.mark.parametrize(
    "limits", [SMALL, pytest.param(LIMITS, marks=slow)], ids=["small", "default"]
)


@pytest.fixture
def nothing_stored_apart(monkeypatch):
    """A few large values stand for very many small ones. Stored apart, they would count as references."""
    monkeypatch.setattr(tags, "LARGE_BYTES", LIMITS.value_bytes)


@SCALES
@pytest.mark.parametrize("gathering", [fan_out_of, chord_of, child_of])
async def test_the_size_of_gathered_results(nothing_stored_apart, tmp_path, limits, gathering):
    # A child's context also has the names of its steps.
    most = limits.gathered_bytes - (300 if gathering is child_of else 0)
    async with Engine(tmp_path / "store.db", app, limits=limits) as engine:
        assert await ending(engine, gathering(most, limits)) == ("completed", "")
        run = await (await engine.submit(gathering(limits.gathered_bytes + 1, limits))).wait()
        assert (run.state, "gathered_bytes" in run.error) == ("failed", True)
        if gathering is child_of:
            await engine.run(run.id).retry()
            assert "too large for its parent" in (await engine.run(run.id).wait()).error


@SCALES
async def test_the_size_of_a_whole_context_or_definition(nothing_stored_apart, tmp_path, limits):
    count = limits.gathered_bytes // limits.value_bytes
    context = {f"{number:04}": "x" * (limits.value_bytes - 6) for number in range(count)}
    async with Engine(tmp_path / "store.db", app, limits=limits) as engine:
        one = Workflow("w").step("s", nothing)
        assert await ending(engine, one, context) == ("completed", "")
        with pytest.raises(InvalidInput, match=r"the context is .*gathered_bytes"):
            await engine.submit(one, context | {"": 0})
        for name, value in context.items():
            one.step(name, nothing, args=[value])
        with pytest.raises(InvalidInput, match=r"the workflow is .*gathered_bytes"):
            await engine.submit(one)


@slow
async def test_the_number_of_steps(engine):
    workflow = Workflow("w").step("0", nothing)
    for number in range(1, LIMITS.steps):
        workflow.step(str(number), nothing, after=str(number // 2))
    assert await ending(engine, workflow) == ("completed", "")
    with pytest.raises(InvalidInput, match="too many steps"):
        workflow.step("over", nothing).build()


@slow
async def test_the_number_of_edges(engine):
    workflow, firsts = Workflow("w"), [f"a{number}" for number in range(1000)]
    for name in firsts:
        workflow.step(name, nothing)
    for number in range(LIMITS.edges // 1000):
        workflow.step(f"b{number}", nothing, after=firsts)
    assert await ending(engine, workflow) == ("completed", "")
    with pytest.raises(InvalidInput, match="too many edges"):
        workflow.step("over", nothing, after="a0").build()


@pytest.mark.parametrize("over", [pytest.param(0, marks=slow), 1])
async def test_the_number_of_items(engine, over):
    workflow = Workflow("w").fan_out("each", nothing, items_from="items")
    state, error = await ending(engine, workflow, {"items": [0] * (LIMITS.fan_out_items + over)})
    assert (state, "fan_out_items" in error) == (("failed", True) if over else ("completed", False))


@slow
async def test_the_context_that_a_remote_job_is_handed():
    context = {f"{number:02}": "x" * (4 * MIB - 4) for number in range(16)}
    one = Workflow("w").step("s", "remote")
    async with served() as api:
        await api.engine.submit(one, context)
        (lease,) = await api.lease()
        assert lease["job"]["payload"]["_context"] == context
        run = await api.engine.submit(one, context | {"": 0})
        assert await api.lease() == []
        assert "remote_context_bytes" in (await run.wait()).error
