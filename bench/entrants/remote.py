"""Callboard as three processes: `callboard serve`, one `callboard worker`, and a Client in this one."""

import asyncio
import atexit
import json
import os
import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import orjson
from callboard import Client, Context, Workflow

from tests.relay import Relay

from .. import shapes
from ..shapes import Result, WrongOutcome, work
from . import Fetch, Place, embedded
from .embedded import app

TRACE_VARIABLE = "BENCH_TRACE_FILE"
BATCH = 1000

if trace_file := os.environ.get(TRACE_VARIABLE):  # in the worker
    atexit.register(lambda: Path(trace_file).write_text(json.dumps(shapes.trace)))


@app.task
async def reader(number: int, ctx: Context) -> Result:
    """Reads the array that it is one item of, so the worker needs all of it."""
    if "split" not in ctx.context:
        raise WrongOutcome("the item was not given its run's context")
    return work(number, "item")


class Driver(embedded.Driver):
    def __init__(self, client: Client, session: aiohttp.ClientSession | None, relay: Relay | None) -> None:
        super().__init__(client)
        self.session = session
        self.relay = relay
        if relay is not None:
            workflow = Workflow("fan").step("split", embedded.split).fan_out("item", reader, after="split")
            self.fan_definition = workflow.fan_in("join", embedded.join, after="item").build()

    @property
    def bytes_moved(self) -> int | None:
        return self.relay and self.relay.bytes

    async def jobs(self, numbers: range) -> Fetch:
        handles = await self.engine.enqueue_many(embedded.job, [{"number": number} for number in numbers])
        views = await asyncio.gather(*(handle.wait() for handle in handles))

        async def fetch() -> list[Any]:
            return [view.result for view in views]

        return fetch

    async def enqueue(self, numbers: range) -> Fetch:
        if self.session is None:
            return await super().enqueue(numbers)
        ids = []
        for start in range(0, len(numbers), BATCH):
            jobs = [
                {"task_name": embedded.UNSERVED, "payload": {"number": number}}
                for number in numbers[start : start + BATCH]
            ]
            async with self.session.post("/api/v1/jobs/batch", data=orjson.dumps({"jobs": jobs})) as reply:
                ids += (await reply.json())["job_ids"]
        return lambda: self.stored_payloads(ids)


@asynccontextmanager
async def _command(*arguments: str, **variables: str) -> AsyncIterator[str]:
    """Gives the line in which it says that it is ready, and stops it cleanly."""
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-m",
        "callboard",
        *arguments,
        env=os.environ | variables,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        assert process.stdout is not None
        while not (line := await process.stdout.readline()).startswith((b"Serving on", b"Working for")):
            if not line:
                raise WrongOutcome(f"callboard {arguments[0]} did not start")
        yield line.decode()
    finally:
        if process.returncode is None:
            process.terminate()
        if code := await process.wait():
            raise WrongOutcome(f"callboard {arguments[0]} exited with {code}")


class Server(NamedTuple):
    url: str
    key: str
    worker_token: str


@asynccontextmanager
async def serving(store: str) -> AsyncIterator[Server]:
    key, token = secrets.token_hex(), secrets.token_hex()
    serve = ("serve", "--db", store, "--api-port", "0", "--api-keys", key, "--worker-token", token)
    async with _command(*serve) as ready:
        yield Server(ready.split()[-1], key, token)


def working(app: str, url: str, token: str, **variables: str) -> AbstractAsyncContextManager[str]:
    return _command("worker", app, "--url", url, "--token", token, **variables)


@asynccontextmanager
async def start(place: Place, queueflow: bool = False, count_bytes: bool = False) -> AsyncIterator[Driver]:
    trace = place.folder / "trace.json"
    store = place.postgres_url or str(place.folder / "callboard.db")
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        url, key, token = await enter(serving(store))
        relay = await enter(Relay(url)) if count_bytes else None
        through = relay.url if relay else url
        await enter(working(f"{__name__}:app", through, token, **{TRACE_VARIABLE: str(trace)}))
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        session = None
        if queueflow:
            session = await enter(aiohttp.ClientSession(url, headers=headers, raise_for_status=True))
        yield Driver(await enter(Client(url, key)), session, relay)
    shapes.trace.extend(map(tuple, json.loads(trace.read_text())))
