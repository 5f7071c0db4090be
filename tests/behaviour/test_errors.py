"""Each mistake gets an error that names its cause, and disturbs nothing else."""

from datetime import UTC, datetime
from functools import partial

import pytest
from callboard import App, EncodingError, Engine, InvalidInput, Limits, NotFound, Workflow, WorkflowError

from tests.behaviour.stage import PATIENCE, entered, finish


async def test_what_does_not_exist_is_not_found(engine):
    for id in ("0" * 24, "no such id", "../x?y#z"):
        run, job = engine.run(id), engine.job(id)
        calls = [run.get, run.wait, run.cancel, run.pause, run.resume, run.retry, run.history, run.analyze]
        for call in [*calls, partial(run.approve, "go"), job.get, job.wait, job.cancel]:
            with pytest.raises(NotFound):
                await call()
    for call in (engine.get_dead_letter, engine.replay_dead_letter):
        with pytest.raises(NotFound, match="dead letter not found: 5"):
            await call(5)
    run = await engine.submit(Workflow("w").gate("review"))
    with pytest.raises(NotFound, match="no step 'reveiw'; did you mean 'review'"):
        await run.approve("reveiw")


def test_an_engine_names_an_argument_of_the_wrong_kind():
    for store in (None, App()):
        with pytest.raises(InvalidInput, match="the first argument is the store"):
            Engine(store)
    with pytest.raises(InvalidInput, match="go on a task"):
        Engine(":memory:", limits=[App().limit("mail", concurrent=1)])


async def test_bad_input_is_refused_and_nothing_is_stored(start):
    engine = await start(limits=Limits(value_bytes=1000))
    one = Workflow("w").step("a", "work")
    cycle = Workflow("w").step("a", "work", after="b").step("b", "work", after="a")
    for call, error, cause in [
        (partial(engine.submit, cycle), WorkflowError, "cycle"),
        (partial(engine.submit, Workflow("w").step("a", "work", after="x")), WorkflowError, "'x'"),
        (partial(engine.submit, one, {"x": float("nan")}), EncodingError, "context"),
        (partial(engine.submit, one, [1]), InvalidInput, "context"),
        (partial(engine.submit, one, {"\ud800": 1}), EncodingError, "surrogate"),
        (partial(engine.submit, one, idempotency_key="a\0"), InvalidInput, "NUL"),
        (partial(engine.enqueue, "work", {"x": "y" * 1000}), EncodingError, "value_bytes"),
        (partial(engine.enqueue, "work", max_retires=1), InvalidInput, "max_retries"),
        (partial(engine.enqueue, "work", run_at=datetime(2030, 1, 1)), InvalidInput, "time zone"),
        (partial(engine.enqueue, "work", run_at=datetime.max.replace(tzinfo=UTC)), InvalidInput, "run_at"),
        (partial(engine.enqueue_many, "work", [{}, {"x": object()}]), EncodingError, r"payloads\[1\]"),
        (partial(engine.enqueue, "work", dealy=1), InvalidInput, "did you mean 'delay'"),
        (partial(engine.enqueue, "work", limits=[]), InvalidInput, "unknown option 'limits'"),
        (partial(engine.get_dead_letter, "1"), InvalidInput, "dead letter's id must be an integer"),
        (partial(engine.run("x").cancel, compensate=None), InvalidInput, "True or False"),
        (partial(engine.run("x").history, "1"), InvalidInput, "after must be an integer"),
        (partial(engine.list_runs, state="done"), InvalidInput, "state must be one of"),
        (partial(engine.list_jobs, cursor="nonsense"), InvalidInput, "cursor"),
    ]:
        with pytest.raises(error, match=cause):
            await call()
    stats = await engine.stats()
    assert (stats.runs, stats.jobs) == ({}, {})


async def test_a_bad_result_or_parameter_fails_its_own_step_at_once(app, start):
    results = {"nan": [float("nan")], "object": object(), "half": "\ud800", "huge": "x" * 2000, "fine": 1}

    @app.task
    async def give(kind: str):
        return results[kind]

    workflow = Workflow("w")
    for kind in results:
        workflow.step(kind, give, payload={"kind": kind}, on_failure="continue")
    workflow.step("mistyped", give, payload={"kind": 5}, on_failure="continue")
    workflow.step("missing", give, on_failure="continue")
    view = await finish(await start(limits=Limits(value_bytes=1000)), workflow)
    assert (view.state, view.context) == ("completed_with_failures", {"fine": 1})
    causes = {"nan": "nan", "object": "object", "half": "surrogate", "huge": "value_bytes"}
    for name, cause in (causes | {"mistyped": "'kind'", "missing": "'kind'"}).items():
        subject, _, problem = view.steps[name].error.partition(": ")
        assert (subject, view.steps[name].attempts) == (f"step {name!r} (task 'give')", 1)
        assert cause in problem.lower()


async def test_a_wait_that_times_out_says_what_the_run_is_waiting_for(engine, stage):
    stage.hold("busy")
    workflow = Workflow("w").gate("review").step("typo", "wrok").step("busy", "work")
    run = await engine.submit(workflow)
    await entered(run, "busy", "running")
    with pytest.raises(TimeoutError) as timeout:
        await run.wait(0.01)
    assert str(timeout.value) == (
        f"run {run.id} is still running after 0.01s; step 'review' waits for approval; "
        "step 'typo': no worker serves task 'wrok' on queue 'default'; step 'busy' is running"
    )
    await run.cancel()
    assert (await run.wait(PATIENCE)).state == "cancelled"
