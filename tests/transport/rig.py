"""An engine behind the real runner, in this process, and a client that holds each reply to the schema."""

import asyncio
import json
import re
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import aiohttp
import anyio
from callboard import Engine
from callboard.server import Credentials, Server
from callboard.transport.http.app import ROUTES
from callboard.transport.http.openapi import describe
from jsonschema import Draft202012Validator
from yarl import URL

KEYS = "ours:default,theirs:other,reader:default:ro"
WORKER = "worker"


@dataclass
class Reply:
    status: int
    headers: Any
    body: bytes

    @property
    def json(self):
        return json.loads(self.body) if self.body else None

    @property
    def error(self):
        return self.status, self.json["error"]


@cache
def _document():
    return describe(ROUTES)


@cache
def _validator(path, method, status):
    document = _document()
    response = document["paths"][path][method]["responses"][str(status)]
    if "$ref" in response:
        response = document["components"]["responses"][response["$ref"].rpartition("/")[2]]
    schema = response.get("content", {}).get("application/json", {}).get("schema", {})
    return Draft202012Validator({**schema, "components": document["components"]})


def _check_schema(method, path, reply):
    templates = [each for each in _document()["paths"] if re.fullmatch(re.sub("{.*?}", "[^/]+", each), path)]
    template = min(templates, key=lambda each: each.count("{"), default=None)
    if template and method in _document()["paths"][template]:
        _validator(template, method, reply.status).validate(reply.json)


@dataclass
class Http:
    session: aiohttp.ClientSession
    url: str
    engine: Engine
    server: Server | None = None
    token: str | None = "ours"

    def using(self, token):
        return replace(self, token=token)

    @property
    def worker(self):
        return self.using(WORKER)

    def open(self, method, path, body=None, headers=None, data=None, **query):
        """A path without a leading slash is under /api/v1."""
        headers = {**({"Authorization": f"Bearer {self.token}"} if self.token else {}), **(headers or {})}
        if data is not None:
            headers.setdefault("Content-Type", "application/json")
        url = self.url + _rooted(path)
        return self.session.request(method, url, json=body, data=data, headers=headers, params=query or None)

    async def send(self, method, path, body=None, **more):
        async with self.open(method, path, body, **more) as response:
            reply = Reply(response.status, response.headers, await response.read())
        _check_schema(method.lower(), _rooted(path).partition("?")[0], reply)
        return reply

    async def get(self, path, **query):
        reply = await self.send("GET", path, **query)
        assert reply.status == 200, reply.body
        return reply.json

    async def post(self, path, body=None, **more):
        reply = await self.send("POST", path, body, **more)
        assert reply.status in (200, 201, 204), reply.body
        return reply.json

    async def enqueue(self, task="work", **body):
        return (await self.post("jobs", {"task_name": task, **body}))["job_id"]

    async def submit(self, *steps, name="flow", **body):
        return (await self.post("workflows", {"name": name, "steps": steps, **body}))["workflow_id"]

    async def lease(self, queue="default", **body):
        return (await self.worker.post(f"queues/{queue}/lease", body))["jobs"]

    async def report(self, verb, lease, **body):
        path = f"jobs/{lease['job']['id']}/{verb}"
        return await self.worker.send("POST", path, {"lease_token": lease["lease_token"], **body})

    async def finish(self, **result):
        """Does the next job as a worker would, and gives it."""
        (lease,) = await self.lease()
        assert (await self.report("complete", lease, result=result)).status == 204
        return lease["job"]

    async def raw(self, method, path, body=b"", length=None):
        """Sends a request on a connection that the test then reads, stalls or drops."""
        address = URL(self.url + _rooted(path))
        reader, writer = await asyncio.open_connection(address.host, address.port)
        head = (
            f"{method} {address.path_qs} HTTP/1.1\r\nHost: localhost\r\n"
            f"Authorization: Bearer {self.token}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {length or len(body)}\r\n\r\n"
        )
        writer.write(head.encode() + body)
        return reader, writer


def _rooted(path):
    return path if path.startswith("/") else f"/api/v1/{path}"


def step(name, *after, **more):
    does_work = not more.keys() & {"gate", "sleep_secs", "workflow"}
    return {"name": name, "depends_on": after, **({"task_name": name} if does_work else {}), **more}


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.002)


async def next_event(response):
    """The fields of a stream's next event, or None at its end. Comments are passed over."""
    while block := (await response.content.readuntil(b"\n\n")).decode():
        if not block.startswith(":"):
            fields = dict(line.split(": ", 1) for line in block.strip().split("\n"))
            return {**fields, "data": json.loads(fields["data"])}
    return None


async def remaining_events(response):
    events = []
    while (event := await next_event(response)) is not None:
        events.append(event)
    return events


@asynccontextmanager
async def served(app=None, credentials=None, cors_origins=(), **options):
    engine = Engine(":memory:", app, **options)
    credentials = credentials or Credentials(KEYS, worker_token=WORKER)
    async with (
        Server(engine, credentials, port=0, cors_origins=cors_origins) as server,
        aiohttp.ClientSession(read_bufsize=2**20) as session,
    ):
        yield Http(session, server.url, engine, server)
