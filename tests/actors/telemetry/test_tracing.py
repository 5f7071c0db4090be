"""A provider can be set only once in a process, so whatever records spans here is a process of its own."""

import json
import subprocess
import sys
from collections import Counter
from http.client import HTTPConnection
from pathlib import Path

import anyio
import pytest
from callboard import App, Context, Engine, Workflow
from callboard.actors.telemetry.tracing import checked, from_headers
from callboard.actors.worker.outcomes import current_delivery
from callboard.server import Credentials, Server

from tests.api.cli.command import environment, read_until, started
from tests.serving import API_KEY, CREDENTIALS, WORKER_TOKEN

HERE = Path(__file__).parent
TRACE_ID, SPAN_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
PARENT = f"00-{TRACE_ID}-{SPAN_ID}-01"

FINISH = """
    handle = engine.run(run.id)
    handle.approve("ask")
    context = handle.wait(60).context
    for job in context["loop"], context["process"], context["child"]["thread"]:
        engine.job(job).wait(60)
"""
EMBEDDED = """
with Engine("a.db", app) as engine, tracer.start_as_current_span("request"):
    run = engine.submit(everything)
with tracer.start_as_current_span("start-up"):
    engine = Engine("a.db", app)
    engine.start()
if True:"""
REMOTE = """
with Client(sys.argv[1], sys.argv[2]) as engine:
    with tracer.start_as_current_span("request"):
        run = engine.submit(everything)"""


def run_program(folder, body, *arguments):
    head = "import sys\nfrom callboard.blocking import Client, Engine\n"
    source = f"{head}from traced_tasks import app, everything, tracer\n{body}"
    variables = environment(SPANS_FILE=str(folder / "spans"), PYTHONPATH=str(HERE))
    result = subprocess.run([sys.executable, "-c", source, *arguments], cwd=folder, env=variables, stderr=-1)
    assert result.returncode == 0, result.stderr.decode()


def check_one_trace(folder, leader_records):
    spans = [json.loads(line) for line in (folder / "spans").read_text().splitlines()]
    spans = [span for span in spans if span["name"] != "start-up"]
    assert len({span["context"]["trace_id"] for span in spans}) == 1
    names = {span["context"]["span_id"]: span["name"] for span in spans}
    kinds, submit = ("on_loop", "in_thread", "in_process"), "submit everything"
    assert Counter((span["name"], names.get(span["parent_id"])) for span in spans) == Counter(
        [("request", None), (submit, "request"), ("process on_loop", submit), ("process undo", submit)]
        + [(f"process {kind}", submit) for kind in kinds]
        + [(f"inside {kind}", f"process {kind}") for kind in kinds]
        + [("process follow_up", f"inside {kind}") for kind in kinds]
        + [("run everything", submit), ("run inner", submit)] * leader_records
    )
    failed = next(span for span in spans if span["name"] == "process on_loop")
    assert failed["status"] == {"status_code": "ERROR", "description": "ValueError: not yet"}
    assert (failed["attributes"]["callboard.step"], failed["attributes"]["callboard.attempt"]) == ("loop", 1)
    return {span["name"]: span for span in spans}


def test_one_trace_follows_a_run_across_a_restart(tmp_path):
    run_program(tmp_path, EMBEDDED + FINISH)
    run = check_one_trace(tmp_path, leader_records=True)["run everything"]
    assert run["attributes"]["callboard.outcome"] == "compensated"
    assert [event["name"] for event in run["events"]] == ["gate completed", "gate failed"]


def test_it_reaches_a_remote_worker_through_a_server_with_no_sdk(tmp_path, serve):
    server = serve(*CREDENTIALS)
    options = ("--url", server.url, "--token", WORKER_TOKEN, "--log-format", "json")
    with started("worker", "traced_tasks", *options, cwd=HERE, SPANS_FILE=str(tmp_path / "spans")) as worker:
        run_program(tmp_path, REMOTE + FINISH, server.url, API_KEY)
        record = json.loads(read_until(worker.stderr, "in a process"))
    attempt = check_one_trace(tmp_path, leader_records=False)["process in_process"]
    assert (record["step"], record["message"]) == ("process", "in a process\nERROR forged")
    assert f"0x{record['span_id']}" == attempt["context"]["span_id"]


async def test_a_traceparent_header_reaches_handlers_and_what_they_enqueue():
    app, seen, done = App(), [], anyio.Event()

    @app.task
    async def first(ctx: Context):
        await ctx.enqueue(second)

    @app.task
    async def second():
        seen.append(current_delivery().trace)
        if len(seen) == 4:
            done.set()

    def post(path, body, parent):
        connection = HTTPConnection(server.url.removeprefix("http://"))
        headers = {"Authorization": "Bearer k", "traceparent": parent, "tracestate": "a=1"}
        connection.request("POST", f"/api/v1/{path}", body, headers | {"Content-Type": "application/json"})
        assert connection.getresponse().status == 201
        connection.close()

    async with Server(Engine(":memory:", app), Credentials("k"), port=0) as server:
        for request in [
            ("workflows", Workflow("w").step("a", first).build().to_json(), PARENT),
            ("jobs", '{"task_name": "first"}', PARENT),
            ("jobs/batch", '{"jobs": [{"task_name": "first"}]}', PARENT),
            ("jobs", '{"task_name": "first"}', "nonsense"),
        ]:
            await anyio.to_thread.run_sync(post, *request)
        await done.wait()
    assert Counter(seen) == {f"{PARENT} a=1": 3, None: 1}


@pytest.mark.parametrize(
    ("parent", "state", "kept"),
    [
        (PARENT, "a=1, b=2", f"{PARENT} a=1, b=2"),
        (PARENT, "a=" + "1" * 600, PARENT),
        (PARENT, "a=\n", PARENT),
        (f"01{PARENT[2:]}-more", None, PARENT),
        (f"{PARENT}-more", None, None),
        (f"ff{PARENT[2:]}", None, None),
        (PARENT.upper(), None, None),
        (PARENT.replace(SPAN_ID, "0" * 16), None, None),
    ],
)
def test_only_a_well_formed_context_is_kept(parent, state, kept):
    assert from_headers(parent, state) == checked(kept) == kept


def test_with_no_sdk_neither_library_is_imported():
    source = """
import sys
from callboard import App, Workflow
from callboard.blocking import Engine
app = App()
@app.task
def work(): pass
with Engine(":memory:", app) as engine:
    assert engine.submit(Workflow("w").step("a", work)).wait().state == "completed"
    engine.enqueue(work).wait()
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert not {"opentelemetry", "prometheus_client"} & set(loaded)
