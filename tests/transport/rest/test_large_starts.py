"""A request that names a registered workflow is read twice, and a large one is parsed only once."""

import pytest
from callboard import App, Workflow
from callboard.transport.http.call import LARGE_BODY

from tests.transport.rig import served

CONTEXT = {"text": "x" * LARGE_BODY}


@pytest.fixture
async def api():
    app = App()
    app.workflow(Workflow("report").step("write", "write"))
    async with served(app=app) as api:
        yield api


async def test_a_run_keeps_its_keys_and_tags(api):
    body = {"workflow": "report", "context": CONTEXT, "idempotency_key": "once", "key": "k", "tags": {"a": 1}}
    first, second = [(await api.post("workflows", body))["workflow_id"] for _ in range(2)]
    run = await api.engine.run(first).get()
    assert (second, run.key, run.tags) == (first, "k", {"a": 1})


async def test_a_signal_keeps_its_start(api):
    start = {"workflow": "report", "context": CONTEXT, "tags": {"a": 1}}
    sent = await api.post("signals", {"name": "go", "key": "k", "start": start})
    assert (await api.engine.run(sent["workflow_id"]).get()).tags == {"a": 1}


async def test_a_schedule_keeps_its_workflow(api):
    await api.post("cron", {"name": "n", "cron_expr": "0 3 1 1 *", "workflow": "report", "context": CONTEXT})
    assert (await api.engine.get_schedule("n")).workflow == "report"
