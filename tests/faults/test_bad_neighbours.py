"""Handlers and callers that misbehave, against a real server."""

import asyncio
import json
import socket
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from http.client import HTTPException

import aiohttp
import pytest

from tests.faults.server import ARGUMENTS, ENVIRONMENT, ended, enqueue, job, peak_memory, until
from tests.serving import API_KEY

MIB = 2**20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def start(serve):
    return partial(serve, *ARGUMENTS, **ENVIRONMENT)


def test_no_handler_stops_the_others_or_keeps_the_server_from_exiting(start, tmp_path):
    server = start("--drain-timeout", "0")
    neighbour = enqueue(server, "held", {"until": str(tmp_path / "release")})
    for task in ("exits_on_the_loop", "exits_in_a_thread"):
        assert ended(server, enqueue(server, task, max_retries=0))["error"] == "SystemExit: 3"
    for task in ("blocks_the_loop", "hangs", "ignores_cancellation"):
        view = ended(server, enqueue(server, task, max_retries=0, timeout_secs=0.2))
        assert [attempt["ending"] for attempt in view["attempts"]] == ["timed_out"], task
    (tmp_path / "release").touch()
    assert [attempt["ending"] for attempt in ended(server, neighbour)["attempts"]] == ["completed"]

    stuck = [enqueue(server, task) for task in ("hangs", "ignores_cancellation")]
    until(lambda: all(job(server, id)["state"] == "running" for id in stuck))
    assert server.stop() == 0
    server.start()
    assert [job(server, id)["attempts"][0]["ending"] for id in stuck] == ["released"] * 2


def test_a_handler_that_kills_the_server_costs_no_job_a_retry(start, tmp_path):
    server = start()
    neighbour = enqueue(server, "held", {"until": str(tmp_path / "release")}, max_retries=0)
    server.call("POST", "/api/v1/queues/risky/pause")
    killer = enqueue(
        server, "kills_the_process", {"once": str(tmp_path / "once")}, max_retries=0, queue="risky"
    )
    with suppress(OSError, HTTPException):  # It may die before it answers.
        server.call("POST", "/api/v1/queues/risky/resume")
    assert server.wait() == 3
    (tmp_path / "release").touch()
    server.start()
    for id in (neighbour, killer):
        assert [attempt["ending"] for attempt in ended(server, id)["attempts"]] == ["lost", "completed"]


@on_linux
def test_stalled_stream_readers_slow_nobody_and_hold_little(start):
    server = start()
    steps = [{"name": f"g{number}", "gate": {}} for number in range(60)]
    body = {"name": "w", "context": {"large": "x" * MIB}, "steps": steps}
    run = "/api/v1/workflows/" + server.call("POST", "/api/v1/workflows", body)[1]["workflow_id"]
    before = peak_memory(server)
    with ExitStack() as stack:
        for view in ("queueflow", "full") * 4:
            reader = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            head = (
                f"GET {run}/events?view={view} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {API_KEY}\r\n\r\n"
            )
            reader.sendall(head.encode())
            assert reader.recv(12) == b"HTTP/1.1 200"
        for step in steps:
            assert server.call("POST", f"{run}/approve", {"step": step["name"]})[0] < 300
        assert server.call("GET", run)[1]["status"] == "completed"
        assert peak_memory(server) - before < 100 * MIB  # A snapshot for each change would be 240 MiB.
        assert server.stop() == 0


@on_linux
async def test_a_flood_is_slowed_or_refused_and_memory_stays_bounded(start):
    server = start("--limits", f"request_bytes={MIB}")
    body = json.dumps({"task_name": "measure", "payload": {"text": "x" * 900_000}}).encode()
    before, headers = (
        peak_memory(server),
        {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"},
    )

    async def post():
        async with session.post(f"{server.url}/api/v1/jobs", data=body) as reply:
            assert reply.status == 201 or reply.headers["Retry-After"]
            return reply.status

    async with aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=0)) as session:
        statuses = Counter(await asyncio.gather(*[post() for _ in range(300)]))
        assert statuses.keys() <= {201, 429} and statuses[429]
        assert await post() == 201
    assert peak_memory(server) - before < 200 * MIB  # It was sent 257 MiB, and keeps each job twice.
    until(
        lambda: server.call("GET", "/api/v1/stats?view=full")[1]["jobs"] == {"completed": statuses[201] + 1}
    )
