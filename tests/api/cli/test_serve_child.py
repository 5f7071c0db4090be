"""`callboard serve` runs plain functions in a child process."""

import os
import signal
from urllib.request import urlopen

import pytest
from callboard import Client, Engine, Workflow

from tests.api.cluster.rig import PATIENCE, endings, until
from tests.serving import API_KEY, CREDENTIALS

APP = """
import ctypes, logging, os, time
from pathlib import Path
from prometheus_client import Counter
from callboard import App, Context
from callboard.cli.runners.apart import split_worker

split_worker.CHECK_EVERY, split_worker.TIMEOUT_GRACE = 0.05, float(os.environ.get("GRACE", 60))
app, calls = App(), Counter("shop_calls", "Calls.")
calls.inc(100)

@app.task
async def quick():
    calls.inc()
    return os.getpid()

@app.task
def plain(a: int, ctx: Context):
    calls.inc(10)
    logging.getLogger("shop").warning("Plain speaking")
    ctx.progress("half")
    return {"pid": os.getpid(), "a": a, "context": dict(ctx.context), "job": ctx.enqueue_blocking("later")}

@app.task(max_retries=0)
def debounce(ctx: Context):
    return [ctx.enqueue_blocking("later", key="shop:7", debounce=3600) for _ in range(2)]

@app.task
def large(size: int):
    return "x" * size

@app.task
def length(text: str):
    return len(text)

@app.task(max_retries=0)
def hog():
    Path(f"began-{os.getpid()}").touch()
    ctypes.PyDLL(None).sleep(600)  # It keeps the GIL.

@app.task(max_retries=0)
def wait_for(name: str):
    Path(f"began-{os.getpid()}").touch()
    while not os.path.exists(name):
        time.sleep(0.01)
    return os.getpid()
"""


@pytest.fixture
def start(serve, tmp_path):
    (tmp_path / "shop.py").write_text(APP)
    return lambda *options, **variables: serve("--app", "shop:app", *CREDENTIALS, *options, **variables)


async def begun(folder):
    """The pid of the process in which a handler has begun."""
    await until(lambda: list(folder.glob("began-*")))
    (note,) = folder.glob("began-*")
    note.unlink()
    return int(note.name.split("-")[1])


def exists(pid):
    return os.path.exists(f"/proc/{pid}")


async def test_a_plain_function_has_its_context_logs_and_metrics_in_the_child(start):
    server = start("--metrics-port", "0")
    workflow = (
        Workflow("w")
        .step("a", "quick")
        .step("b", "plain", after="a")
        .step("text", "large", after="b", payload={"size": 700_000})
        .step("length", "length", after="text")
    )
    async with Client(server.url, API_KEY) as client:
        run = await (await client.submit(workflow, {"given": 1})).wait(PATIENCE)
        pid, seen = server.process.pid, run.context["b"]
        assert (run.context["a"], seen["a"], seen["context"]) == (pid, pid, {"given": 1, "a": pid})
        assert (seen["pid"] != pid, run.context["length"]) == (True, 700_000)
        assert (await client.job(seen["job"]).get()).task == "later"
        assert (await client.job(run.steps["b"].job_id).get()).progress == "half"
    assert f"step=b job={run.steps['b'].job_id} attempt=1]: Plain speaking" in server.log()
    (url,) = [line.split()[-1] for line in server.output if line.startswith("Metrics")]
    with urlopen(url) as reply:
        text = reply.read().decode()
    assert "\nshop_calls_total 111.0\n" in text and "\ncallboard_leader 1.0\n" in text
    assert (server.stop(), exists(seen["pid"])) == (0, False)


async def test_a_plain_function_can_enqueue_with_a_key(start):
    async with Client(start().url, API_KEY) as client:
        first, second = await (await client.enqueue("debounce")).result(PATIENCE)
        assert (second, (await client.job(first).get()).key) == (first, "shop:7")


async def test_a_child_that_hangs_or_dies_stops_nothing_else_and_is_replaced(start, tmp_path):
    server = start("--concurrency", "2", GRACE="0.5")
    async with Client(server.url, API_KEY) as client:
        hog = await client.enqueue("hog", timeout=0.5)
        hung = await begun(tmp_path)
        assert (await (await client.enqueue("quick")).wait(PATIENCE)).state == "completed"
        assert endings(await hog.wait(PATIENCE)) == ["timed_out"]
        await until(lambda: not exists(hung))

        job = await client.enqueue("wait_for", {"name": "go"})
        os.kill(await begun(tmp_path), signal.SIGKILL)
        successor = await begun(tmp_path)
        (tmp_path / "go").touch()
        view = await job.wait(PATIENCE)
        assert (endings(view), view.result) == (["lost", "completed"], successor)
    server.kill()
    await until(lambda: not exists(successor) or ") Z" in open(f"/proc/{successor}/stat").read())  # noqa: SIM115


async def test_a_signal_to_both_drains_and_a_second_hands_back_what_a_hung_child_has(start, tmp_path):
    server = start()
    async with Client(server.url, API_KEY) as client:
        short = await client.enqueue("wait_for", {"name": "go"})
        child = await begun(tmp_path)
        long = await client.enqueue("wait_for", {"name": "never"})
        await begun(tmp_path)
        os.kill(child, signal.SIGTERM)
        server.signal()
        await until(lambda: server.call("GET", "/ready")[0] == 503)
        (tmp_path / "go").touch()
        await until(lambda: server.call("GET", f"/api/v1/jobs/{short.id}")[1]["status"] == "completed")
    os.kill(child, signal.SIGSTOP)
    server.signal()
    assert (server.wait(), exists(child)) == (143, False)
    async with Engine(tmp_path / "callboard.db") as engine:
        assert endings(await engine.job(long.id).get()) == ["released"]
