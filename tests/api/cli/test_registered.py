"""Starting a registered workflow by name, from the command line and over HTTP."""

import json
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from tests.api.cli.conftest import Shell
from tests.serving import API_KEY, ServerProcess

APP = """
from callboard import App, Workflow
app = App()

@app.task
async def pay(total: int, currency: str):
    return f"{total} {currency}"

app.workflow(Workflow("order", context={"currency": "EUR"}).step("pay", pay))
app.schedule("yearly", "0 0 1 1 *", "order", context={"total": 1})
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registered")
    (folder / "shop.py").write_text(APP)
    with ServerProcess(folder, "--app", folder / "shop.py", "--api-keys", f"{API_KEY}:default") as server:
        yield server


def test_the_command_line(server):
    shell = Shell(CALLBOARD_URL=server.url, CALLBOARD_TOKEN=API_KEY)
    assert shell("workflow", "registered").stdout.split()[-5:] == [
        "order",
        "graph",
        "1",
        "[currency]",
        "total",
    ]
    run = shell.json("workflow", "create", "--name", "order", "--context", '{"total": 4}', "--wait")
    assert run["context"]["pay"] == "4 EUR"
    assert "either --file or --name" in shell("workflow", "create", code=2).stderr
    assert "needs 'total'" in shell("workflow", "create", "--name", "order", code=2).stderr
    signal = ("workflow", "signal", "--key", "k", "paid", "--start-name", "order")
    assert "needs 'total'" in shell(*signal, code=2).stderr
    started = shell.json(*signal, "--context", '{"total": 5}')["run_id"]
    assert shell.json("workflow", "wait", started)["context"]["pay"] == "5 EUR"
    create = ("cron", "create", "c", "0 0 1 1 *", "--replace")
    assert shell.json(*create, "--workflow", "order", "--context", '{"total": 4}')["workflow"] == "order"
    assert shell.json(*create, "--task", "order")["task"] == "order"
    assert shell.json("cron", "get", "yearly")["workflow"] == "order"


def test_http(server):
    def call(path, **body):
        headers = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}
        request = Request(f"{server.url}/api/v1{path}", json.dumps(body).encode() if body else None, headers)
        try:
            with urlopen(request) as reply:
                return json.load(reply)
        except HTTPError as error:
            with error:
                return error.code

    assert call("/registered-workflows")["workflows"][0]["inputs"]["required"] == ["total"]
    start = {"workflow": "order", "context": {"total": 4, "large": "x" * 50_000}, "idempotency_key": "k"}
    id = call("/workflows", **start)["workflow_id"]
    assert call("/workflows", **start) == {"workflow_id": id}
    assert call(f"/workflows/{id}?wait=10&view=full")["context"]["pay"] == "4 EUR"
    assert call("/workflows", workflow="ordr") == 404
    for wrong in ({"workflow": "order"}, {"workflow": 1}, {"workflow": ""}, {**start, "steps": []}):
        assert call("/workflows", **wrong) == 400
    cron = {"name": "h", "cron_expr": "0 0 1 1 *", "context": {"total": 2}}
    assert call("/cron", **cron, task_name="pay") == 400
    call("/cron", **cron, workflow="order")
    assert call("/cron/h?view=full")["payload"] == {"currency": "EUR", "total": 2}
