import asyncio
from dataclasses import asdict

import pytest
from callboard import App, RunView, Workflow
from callboard.workflow.formats import parse
from pydantic import TypeAdapter

from tests.transport.rig import served, step, until

EVERY_KIND = (
    step("load", config={"timeout": 0.5, "retry_delay_secs": 1.2}, compensate="unload"),
    step("each", "load", fan_out={"path": ["load", "a.b"], "tolerate": 1}),
    step("sum", "each", fan_in=True),
    step("ask", "sum", gate={"message": "Ship?"}, when={"any": [{"path": ["load", "a.b"]}]}),
    step("nap", "ask", sleep_secs=0),
    step("child", "nap", workflow={"name": "inner", "timeout_secs": 99.5, "steps": [step("leaf")]}),
)


def waits_for_news_and_end(api):
    hub = api.engine.host.hub
    return hub.changes.waiting and hub.endings.waiting


async def test_our_step_kinds_look_plain_by_default_and_exact_in_full(api):
    id = await api.submit(*EVERY_KIND, context={"big": 2**64 - 1, "small": -(2**63)})
    await api.finish(**{"a.b": [1]}), await api.finish(), await api.finish()
    load, each, _, ask, _, child = (await api.get(f"workflows/{id}"))["steps"]
    assert (load["config"]["timeout_secs"], load["config"]["retry_delay_secs"]) == (1, 2)
    assert (each["fan_out"], ask["task_name"]) == ({"path": "load.a.b"}, "")
    assert child["workflow"]["timeout_secs"] == 100
    statuses = [each["status"] for each in (await api.get(f"workflows/{id}/steps"))["steps"]]
    assert statuses == ["completed"] * 3 + ["running", "pending", "pending"]

    full = await api.send("GET", f"workflows/{id}", view="full")
    view = await api.engine.run(id).get()
    assert TypeAdapter(RunView).validate_json(full.body) == view
    assert full.json.keys() == asdict(view).keys()
    assert full.json["context"]["big"] == 2**64 - 1
    assert (await api.get(f"workflows/{id}/steps", view="full"))["steps"] == list(full.json["steps"].values())


async def test_a_definition_can_be_read_back_and_submitted_again(api):
    id = await api.submit(*EVERY_KIND, context={"secret": 1})
    graph = await api.get(f"workflows/{id}/definition")
    assert "context" not in graph
    again = (await api.post("workflows", graph))["workflow_id"]
    assert await api.get(f"workflows/{again}/definition") == graph


@pytest.mark.parametrize("size", [2, 1000])
async def test_a_repeated_definition_is_compiled_once(api, monkeypatch, size):
    compiled, assemble = [], parse.assemble
    monkeypatch.setattr(parse, "assemble", lambda *values: compiled.append(1) or assemble(*values))
    steps = [step("s0"), *(step(f"s{n}", f"s{n - 1}") for n in range(1, size))]
    for n in range(3):
        id = await api.submit(*steps, name="again", context={"n": n}, idempotency_key=f"k{n}", queue=f"q{n}")
        assert (await api.engine.run(id).get()).context == {"n": n}
        assert len(await api.lease(f"q{n}")) == 1
    assert len(compiled) == 1


async def test_a_key_makes_a_repeated_submit_give_the_first_run(api):
    body = {"name": "once", "steps": [step("a")]}
    first = await api.post("workflows", body, headers={"Idempotency-Key": "order 1"})
    assert await api.post("workflows", {**body, "idempotency_key": "order 1"}) == first
    assert await api.post("workflows", body, headers={"Idempotency-Key": ""}) != first
    both = await api.send(
        "POST", "workflows", {**body, "idempotency_key": "a"}, headers={"Idempotency-Key": "b"}
    )
    assert both.status == 400


async def test_a_repeated_call_id_takes_effect_once(api):
    body, headers = {"name": "once", "steps": [step("a")]}, {"Callboard-Call-Id": "1"}
    first = await api.post("workflows", body, headers=headers)
    headers["Callboard-Repeated"] = "1"
    assert await api.post("workflows", body, headers=headers) == first
    assert (await api.post("jobs/batch", {"jobs": [{"task_name": "t"}]}, headers=headers))["count"] == 1


async def test_gates_are_listed_and_decided(api):
    name = "../a/b?c"
    yes, no = [await api.submit(step(name, gate={"message": "Ship?"})) for _ in range(2)]
    page = await api.get("gates", limit=1, include_total="true")
    assert (page["items"][0]["run_id"], page["items"][0]["message"], page["total"]) == (no, "Ship?", 2)
    assert (await api.get("gates", cursor=page["next_cursor"]))["items"][0]["run_id"] == yes

    decision = {"step": name, "by": "ops", "data": [1], "idempotency_key": "k"}
    for _ in range(2):
        await api.post(f"workflows/{yes}/approve", decision)
    assert (await api.get(f"workflows/{yes}"))["context"][name] == {
        "approved": True,
        "by": "ops",
        "data": [1],
    }
    second = await api.send("POST", f"workflows/{yes}/reject", {"step": name})
    assert (second.status, second.headers["Callboard-Reason"]) == (409, "already_decided")
    assert (await api.send("POST", f"workflows/{no}/reject", {"step": "other"})).status == 404
    await api.post(f"workflows/{no}/reject", {"step": name, "reason": "too dear"})
    assert "too dear" in (await api.get(f"workflows/{no}"))["error_message"]


async def test_a_paused_run_starts_nothing_until_it_is_resumed(api):
    id = await api.submit(step("a"))
    await api.post(f"workflows/{id}/pause")
    assert ((await api.get(f"workflows/{id}"))["status"], await api.lease()) == ("running", [])
    await api.post(f"workflows/{id}/resume")
    await api.finish()
    for verb in ("pause", "cancel", "retry"):
        status, error = (await api.send("POST", f"workflows/{id}/{verb}")).error
        assert (status, error[:10]) == (409, "conflict: ")


@pytest.mark.parametrize(("body", "state"), [(None, "compensating"), ({"compensate": False}, "cancelled")])
async def test_cancel_compensates_unless_told_not_to(api, body, state):
    id = await api.submit(step("pay", compensate="refund"), step("ship", "pay"))
    await api.finish(charge=7)
    await api.post(f"workflows/{id}/cancel", body)
    assert (await api.get(f"workflows/{id}", view="full"))["state"] == state
    undoing = [(each["job"]["task_name"], each["job"]["payload"]["_args"]) for each in await api.lease()]
    assert undoing == ([("refund", [{"charge": 7}])] if body is None else [])


async def test_runs_are_listed_by_our_filters_and_queueflows(api):
    parent = await api.submit(
        step("c", workflow={"name": "inner", "steps": [step("a")]}), idempotency_key="k"
    )
    child = (await api.get(f"workflows/{parent}/steps"))["steps"][0]["child_workflow_id"]
    paused = await api.submit(step("a"), name="other")
    await api.post(f"workflows/{paused}/pause")

    async def ids(**query):
        plain, full = await api.get("workflows", **query), await api.get("workflows", view="full", **query)
        assert [run["id"] for run in plain["workflows"]] == [run["id"] for run in full["items"]]
        assert not any("steps" in run for run in full["items"])
        return [run["id"] for run in full["items"]]

    assert await ids(status="running", queue="ignored") == [paused, child, parent]
    assert await ids(status="created") == await ids(name="\0") == []
    assert await ids(state="paused") == await ids(name="other") == [paused]
    assert await ids(parent_id=parent) == [child]
    assert await ids(top_level="true", order_by="created_at ASC") == [parent, paused]
    assert await ids(idempotency_key="k") == [parent]


async def test_history_and_the_run_can_be_long_polled(api):
    id = await api.submit(step("a"))
    events = (await api.get(f"workflows/{id}/history"))["events"]
    assert [(each["number"], each["state"]) for each in events] == [(1, "running"), (2, "ready")]
    assert (await api.get(f"workflows/{id}/history", after=2, wait=0.01))["events"] == []
    news = asyncio.create_task(api.get(f"workflows/{id}/history", after=2, wait=60, limit=1))
    end = asyncio.create_task(api.get(f"workflows/{id}", wait=60))
    await until(lambda: waits_for_news_and_end(api))
    await api.finish()
    assert [(each["number"], each["state"]) for each in (await news)["events"]] == [(3, "running")]
    assert (await end)["status"] == "completed"


async def test_analysis_and_diagrams(api):
    id = await api.submit(step("a"), step("b", "a"))
    await api.finish(), await api.finish()
    analysis = await api.get(f"workflows/{id}/analysis")
    assert (analysis["critical_path"], analysis["levels"]) == (["a", "b"], [["a"], ["b"]])
    dot = await api.get(f"workflows/{id}/diagram", format="dot")
    assert dot["format"] == "dot" and "n0 -> n1" in dot["diagram"] and "completed" not in dot["diagram"]
    assert "class a completed" in (await api.get(f"workflows/{id}/diagram", view="full"))["diagram"]


async def test_the_servers_own_tasks_show_results_and_tracebacks():
    app = App()

    @app.task
    async def count() -> int:
        return 3

    @app.task(max_retries=0)
    async def divide(count: int) -> float:
        return count / 0

    async with served(app) as api:
        run = await api.engine.submit(
            Workflow("w").step("count", count).step("divide", divide, after="count")
        )
        steps = (await api.get(f"workflows/{run.id}", view="full", wait=30))["steps"]
        assert (await api.get(f"jobs/{steps['count']['job_id']}"))["result"] == {"value": 3}
        assert (await api.get(f"jobs/{steps['count']['job_id']}", view="full"))["result"] == 3
        failed = await api.get(f"jobs/{steps['divide']['job_id']}", view="full")
        assert "count / 0" in failed["attempts"][0]["traceback"]
        assert await api.get("tasks") == {"tasks": ["count", "divide"]}
        assert (await api.get("tasks", view="full"))["tasks"][1]["parameters"][0]["name"] == "count"
