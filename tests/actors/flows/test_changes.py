"""A run meets other code than it began with."""

import asyncio
import json

import anyio
import pytest
from callboard import App, Engine, Flow

from tests.api.cli.command import callboard

pytestmark = pytest.mark.anyio

EFFECTS = []


async def do(name):
    EFFECTS.append(name)


def release(body):
    app = App("shop")
    return app, app.workflow(body, name="order")


async def original(flow: Flow):
    await flow.step("a", do, "a")
    await flow.step("b", do, "b")
    await flow.gate("wait")
    await flow.step("c", do, "c")


async def added(flow: Flow):
    await flow.step("new", do, "new")
    await original(flow)


async def removed(flow: Flow):
    await flow.step("b", do, "b")


async def reordered(flow: Flow):
    await flow.step("b", do, "b")
    await flow.step("a", do, "a")


async def other_arguments(flow: Flow):
    await flow.step("a", do, "z")


async def cut_short(flow: Flow):
    await flow.step("a", do, "a")


async def later(flow: Flow):
    async with asyncio.timeout(3600):
        await flow.step("a", do, "a", max_retries=9)
    await flow.step("b", do, "b")
    await flow.gate("wait")
    await flow.step("new", do, "new")


async def patched(flow: Flow):
    if flow.patched("early"):
        await flow.step("new", do, "early")
    await original(flow)
    if flow.patched("late"):
        await flow.step("new", do, "late")


async def until(run, is_so):
    with anyio.fail_after(20):
        while not is_so(view := await run.get()):
            await asyncio.sleep(0.005)
    return view


async def at_the_gate(store, body, **options):
    EFFECTS.clear()
    app, order = release(body)
    async with Engine(store, app, **options) as engine:
        run = await engine.submit(order.bind())
        await until(run, lambda view: "'wait'" in " ".join(view.waiting_for))
    return run.id


@pytest.mark.parametrize(
    ("body", "stored", "instead", "line"),
    [
        (added, "a", "asks for the step 'new'", 1),
        (removed, "a", "asks for the step 'b'", 1),
        (reordered, "a", "asks for the step 'b'", 1),
        (other_arguments, "a", "with other arguments", 1),
        (cut_short, "b", "returns without asking for it", 0),
    ],
)
async def test_a_mismatch_pauses_the_run_until_the_code_fits(tmp_path, body, stored, instead, line):
    id = await at_the_gate(store := tmp_path / "store.db", original)
    async with Engine(store, release(body)[0]) as engine:
        await engine.run(id).approve("wait")
        why = " ".join((await until(engine.run(id), lambda view: view.state == "paused")).waiting_for)
    assert f"the history has the step {stored!r}" in why and instead in why
    assert f"{__file__}:{body.__code__.co_firstlineno + line}" in why
    assert EFFECTS == ["a", "b"]
    async with Engine(store, release(original)[0]) as engine:
        await engine.run(id).result(20)
    assert EFFECTS == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("old", "new", "effects"),
    [
        (original, later, ["a", "b", "new"]),
        (original, patched, ["a", "b", "c", "late"]),
        (patched, patched, ["early", "a", "b", "c", "late"]),
    ],
)
async def test_a_compatible_change_goes_on(tmp_path, old, new, effects):
    id = await at_the_gate(store := tmp_path / "store.db", old)
    async with Engine(store, release(new)[0]) as engine:
        await engine.run(id).approve("wait")
        await engine.run(id).result(20)
    assert effects == EFFECTS


NEW_CODE = """
from callboard import App
app = App("shop")

@app.workflow
async def order(flow):
    flow.log.error("said again")
    for name in {names}:
        await flow.step(name, exit, name)
    await flow.gate("wait")
    await flow.step("c", exit, "c")
"""


async def test_the_check_finds_a_mismatch_beforehand(tmp_path):
    id = await at_the_gate(tmp_path / "store.db", original, tenant="acme")  # It is not told the tenant.
    check = ("workflow", "check", "--db", "store.db", "--app")
    for name in ("ab", "ba"):
        (tmp_path / f"{name}.py").write_text(NEW_CODE.format(names=repr(name)))
    fits = callboard(*check, "ab:app", cwd=tmp_path)
    assert (fits.returncode, fits.stderr) == (0, "")
    assert fits.stdout == "Checked 1 run: none would be paused by this code.\n"
    differs = callboard(*check, "ba:app", "--json", cwd=tmp_path)
    (found,) = json.loads(differs.stdout)["mismatches"]
    assert (differs.returncode, found["run_id"]) == (1, id) and "ba.py:9" in found["mismatch"]
