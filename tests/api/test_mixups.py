"""A task, a workflow and a bound call are easily given in each other's place. The error has the cure."""

from contextlib import closing

import pytest
from callboard import App, Flow, InvalidInput, Workflow, at
from callboard.testing import TestEngine

app = App()


@app.task
async def double(n: int) -> int:
    return 2 * n


@app.workflow
async def report(flow: Flow, days: int, title: str = "") -> None: ...


@app.workflow
async def bound_compensator(flow: Flow) -> None:
    await flow.run(double.bind(1), compensate=double.bind(1))


async def test_starting_the_wrong_kind_of_thing():
    async with TestEngine(app) as engine:
        with pytest.raises(InvalidInput, match="start a workflow with submit"):
            await engine.enqueue(report, {"days": 1})
        with pytest.raises(InvalidInput, match="start a task with enqueue"):
            await engine.submit(double, {"n": 1})
        with closing(double(1)) as called, pytest.raises(InvalidInput, match=r"write task\.bind"):
            await engine.enqueue(called)
        done = await engine.finish(await engine.submit(bound_compensator.bind()))
        assert "give the task itself, without bind()" in done.error


@pytest.mark.parametrize(("given", "cure"), [(double.bind(1), "payload="), (report, "sub_workflow")])
def test_a_step_of_the_wrong_kind_of_thing(given, cure):
    with pytest.raises(InvalidInput, match=cure):
        Workflow("w").step("a", given)


@pytest.mark.parametrize(("given", "meant"), [("limit", "limits"), ("alias", "aliases"), ("nme", "name")])
def test_a_misspelt_option_of_the_task_itself(given, meant):
    with pytest.raises(InvalidInput, match=f"did you mean '{meant}'"):
        App().task(**{given: "x"})


@pytest.mark.parametrize(("place", "path"), [(at("a.b"), "a.b"), (at("a.v2", 0), ["a.v2", 0])])
def test_items_from_takes_a_place_as_until_and_message_do(place, path):
    first, second = (Workflow("w").fan_out("f", double, items_from=each).build() for each in (place, path))
    assert first.to_json() == second.to_json()


def test_a_schedule_must_give_a_function_its_arguments():
    for target, context in [(report, None), (report, {"day": 1}), ("report", {"title": "x"})]:
        with pytest.raises(InvalidInput, match="workflow 'report' needs 'days'"):
            app.schedule("daily", "@daily", target, context=context)
    App().schedule("daily", "@daily", report, context={"days": 1})
