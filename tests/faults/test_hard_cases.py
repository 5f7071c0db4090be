"""Shapes and races that workflow engines are known to get wrong."""

import asyncio
import json
from contextlib import suppress

import pytest
from callboard import App, Conflict, Engine, NonRetryable, NotFound, OutcomeUnknown, Workflow, at
from callboard.persistence import admin
from callboard.persistence.store import StoreUnavailable

from tests.behaviour.stage import PATIENCE, conflict, finish, states
from tests.transport.rpc.rig import until

app = App()


@app.task
async def give(value=None):
    return value


@app.task
async def fail(error="broken", *_):
    raise NonRetryable(str(error))


@app.task
async def kilobyte(number: int):
    return "\ud800" if number == -1 else "\\ud800" if number == -2 else "x" * 1024


@app.task
async def count(results):
    return len(results)


@app.task
async def read_skipped(skipped):
    return skipped


@app.task
async def read_or_default(skipped="default"):
    return skipped


@pytest.fixture
async def engine():
    async with Engine(":memory:", app) as engine:
        yield engine


async def test_a_failure_deep_in_one_chain_settles_every_join(engine):
    workflow = Workflow("w").step("a1", fail, on_failure="skip").step("a2", give, after="a1").step("b", give)
    workflow.step("join", give, after=["a2", "b"]).step(
        "tolerant", give, after=["a2", "b"], condition="always"
    )
    run = await finish(engine, workflow)
    assert (run.state, "'a1' failed" in run.error) == ("completed_with_failures", True)
    assert [states(run)[name] for name in ("a2", "join", "tolerant")] == ["skipped", "skipped", "completed"]
    assert run.steps["tolerant"].attempts == 1


async def test_ten_thousand_results_reach_their_join(engine):
    workflow = Workflow("w").fan_out("each", kilobyte, items_from="items").fan_in("join", count, after="each")
    assert (await finish(engine, workflow, {"items": list(range(10_000))})).context["join"] == 10_000


async def test_when_every_item_fails_the_summary_is_short_and_clean_up_runs(engine, caplog):
    caplog.set_level("CRITICAL", "callboard.worker")
    workflow = Workflow("w").fan_out("each", fail, items_from="items", on_failure="continue")
    workflow.step("clean", give, after="each", condition="on_failure")
    run = await finish(engine, workflow, {"items": ["x" * 1024] * 800})
    assert ("800 of 800 items failed" in run.error, len(run.error) < 2000) == (True, True)
    assert states(run)["clean"] == "completed"


@pytest.mark.parametrize("items", [[], [1]])
async def test_a_fan_out_that_has_not_expanded_is_not_an_empty_one(engine, items):
    workflow = Workflow("w").gate("source").fan_out("each", give, after="source", items_from="source.data")
    run = await engine.submit(workflow.step("last", give, after="each", condition="always"))
    assert states(await run.get()) == {"source": "waiting_approval", "each": "pending", "last": "pending"}
    await run.approve("source", items)
    assert (await run.wait(PATIENCE)).context["each"] == {"results": items}


async def test_whatever_reads_a_skipped_step_settles_at_once(engine):
    flow = {"after": "skipped", "on_failure": "continue"}
    workflow = (
        Workflow("w", context={"go": False})
        .step("skipped", give, when=at("go").eq(True))
        .step("argument", read_skipped, **flow)
        .step("default", read_or_default, **flow)
        .step("condition", give, when=at("skipped").eq(1), **flow)
        .fan_out("source", give, **flow)
    )
    run = await finish(engine, workflow)
    assert (run.context["default"], states(run)["condition"]) == ("default", "skipped")
    for name in ("argument", "source"):
        assert (states(run)[name], "skipped" in run.steps[name].error) == ("failed", True)


async def test_one_result_that_cannot_be_stored_spoils_no_other_in_its_batch(engine):
    workflow = Workflow("w").fan_out("each", kilobyte, items_from="items", tolerate=1)
    result = (await finish(engine, workflow, {"items": [-1, -2, *range(98)]})).context["each"]
    assert result["results"] == [None, "\\ud800", *["x" * 1024] * 98]
    assert "surrogate" in result["errors"][0]["error"]


async def test_a_failure_is_not_mistaken_for_a_skip_by_its_words(rig):
    engine = await rig.start()
    run = await engine.submit(Workflow("w").step("a", "t", on_failure="skip").step("b", "t", after="a"))
    await rig.report(await rig.claim(), "refused", error="condition not met")
    view = await run.get()
    assert (view.state, states(view)["b"]) == ("completed_with_failures", "skipped")


async def test_a_chain_of_children_does_not_double_the_context(engine):
    workflow, child = Workflow("w", context={"seed": "x" * 1000}), Workflow("child").step("s", give)
    for number in range(12):
        workflow.sub_workflow(f"c{number}", child, after=[f"c{number - 1}"] if number else [])
    assert len(json.dumps((await finish(engine, workflow)).context)) < 2000


async def test_a_retried_sub_workflow_is_not_settled_by_its_childs_old_ending(rig):
    engine = await rig.start()
    run = await engine.submit(Workflow("w").sub_workflow("child", Workflow("c").step("a", "t")))
    await rig.report(await rig.claim(), "refused")
    await rig.evict()
    await run.retry()
    run = (await rig.start()).run(run.id)
    await rig.advance(3600)
    assert states(await run.get()) == {"child": "running"}
    await rig.report(await rig.claim())
    assert (await run.get()).state == "completed"


@pytest.mark.parametrize("cancel_first", [True, False])
async def test_a_cancel_that_shares_a_commit_with_the_last_step_says_whether_it_won(rig, cancel_first):
    engine = await rig.start()
    run = await engine.submit(Workflow("w").step("a", "t"))
    calls = [run.cancel(), rig.report(await rig.claim())]
    answers = await asyncio.gather(*(calls if cancel_first else reversed(calls)), return_exceptions=True)
    lost = any(isinstance(answer, Conflict) for answer in answers)
    state = (await (await rig.start()).run(run.id).get()).state
    assert (lost, state) == ((False, "cancelled") if cancel_first else (True, "completed"))


async def test_a_failure_its_dead_letter_and_its_runs_end_are_one_commit(rig):
    engine = await rig.start()
    run = await engine.submit(Workflow("w").step("a", "t"))
    held = await rig.claim()
    rig.store.lost_answer = RuntimeError("the process dies after one commit")
    with pytest.raises(OutcomeUnknown):
        await rig.report(held, "refused")
    engine = await rig.start()
    assert (await engine.run(run.id).get()).state == "failed"
    assert [letter.job_id for letter in (await engine.list_dead_letters()).items] == [held[0].job_id]


async def test_a_crash_at_the_first_commit_of_a_cancel_leaves_no_descendant_running(rig):
    workflow = Workflow("w").step("a", "t")
    for _ in range(2):
        workflow = Workflow("w").sub_workflow("child", workflow)
    run = await (await rig.start()).submit(workflow)
    await rig.claim()
    rig.store.lost_answer = RuntimeError("the process dies after one commit")
    with pytest.raises(OutcomeUnknown):
        await run.cancel()
    assert [each.state for each in (await (await rig.start()).list_runs()).items] == ["cancelled"] * 3


async def test_an_early_approval_outlives_a_restart_and_is_used_once(rig):
    run = await (await rig.start()).submit(Workflow("w").step("a", "t").gate("go", after="a"))
    await run.approve("go", by="first")
    run = (await rig.start()).run(run.id)
    assert await conflict(run.approve("go", by="second")) == "already_decided"
    await rig.report(await rig.claim())
    assert (await run.get()).context["go"]["by"] == "first"


async def test_a_worker_that_comes_back_under_its_old_name_does_not_keep_its_old_leases(rig):
    job = await (await rig.start()).enqueue("t")
    await rig.claim(lease=10, worker="same")
    again = []
    for _ in range(30):
        await rig.advance(1)
        again += await rig.claim(lease=100, worker="same")
    assert [(each.job_id, each.token) for each in again] == [(job.id, 2)]


async def test_an_outage_in_the_middle_of_recovery_strands_no_run(postgres_url, monkeypatch):
    from callboard.persistence.postgres.store import PostgresStore

    async with Engine(postgres_url) as engine:
        runs = await asyncio.gather(*[engine.submit(Workflow("w").step("a", "give")) for _ in range(100)])
    select, outages = PostgresStore.select, ["jobs", "run_facts", "definitions"]

    async def unsteady(store, query):
        if outages and query.table.name == outages[-1]:
            raise StoreUnavailable(f"the connection was lost while reading {outages.pop()}")
        return await select(store, query)

    monkeypatch.setattr(PostgresStore, "select", unsteady)
    async with Engine(postgres_url, app) as engine:
        assert {(await engine.run(run.id).wait(PATIENCE)).state for run in runs} == {"completed"}
    assert not outages


async def test_writers_a_reader_pruning_and_cancelled_calls_meet_no_lock(tmp_path, caplog):
    workflow = Workflow("w").step("a", give).step("b", give, after="a")

    async def write(number):
        call = asyncio.create_task(engine.submit(workflow))
        await asyncio.sleep(0)
        if number % 4 == 0:
            return call.cancel()
        with suppress(NotFound):  # It has been pruned already.
            assert (await (await call).wait(PATIENCE)).state == "completed"

    async with Engine(tmp_path / "store.db", app, retention=0.01) as engine:
        for _ in range(3):
            *_, problems = await asyncio.gather(*map(write, range(200)), admin.check(tmp_path / "store.db"))
            assert problems == []
        await until(lambda: pruned(engine))
    assert [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")] == []


async def pruned(engine):
    return not (await engine.list_runs()).items
