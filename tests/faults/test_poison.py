"""Nothing that a caller or a worker sends can stop a batch from being sealed, stored or read back."""

import json
from base64 import b64encode
from random import Random
from uuid import uuid4

import aiohttp
from callboard import App, Engine, Workflow
from callboard.persistence import admin

from tests.transport.rpc.rig import KEY, WORKER, server_on

LONGEST_NAME = b64encode(Random(0).randbytes(768)).decode()
"""It does not compress, and PostgreSQL refuses an index entry past 2,704 bytes."""
TEXTS = ["a\0b", "\ud800", "\\ud800\uffff\U0010ffff", "", LONGEST_NAME, LONGEST_NAME * 3]
NUMBERS = [-1, 0, 5e-324, 2**31, 2**63, 2**64, 253402300800, 1e308, float("nan")]
TIMES = ["0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "9998-12-31T23:59:59Z"]

CONFIG = {
    "queue": "q",
    "priority": 1,
    "timeout": 9,
    "max_retries": 1,
    "retry_delay_secs": 9,
    "jitter_factor": 0,
}
STEPS = [
    {"name": "a", "task_name": "t", "compensate": "u", "cache": 9, "payload": {"k": "v"}},
    {"name": "b", "gate": {"message": "m", "timeout_secs": 9}},
    {"name": "c", "sleep_secs": 9},
    {
        "name": "d",
        "task_name": "t",
        "fan_out": {"path": "l", "item_key": "k", "max_parallel": 1, "tolerate": 1},
    },
]
LIMIT = {"name": "l", "concurrent": 9, "rate": [99, 9], "key": "k"}
PROFILE = {"id": "w", "queues": ["remote"], "tasks": [{"name": "t", "version": "1"}], "host": "h", "pid": 1}


def variants(tree):
    """The tree with each text and number in turn made awkward."""
    if isinstance(tree, dict):
        for key, member in tree.items():
            yield from ({**tree, key: variant} for variant in variants(member))
    elif isinstance(tree, list):
        for at, member in enumerate(tree):
            yield from ([*tree[:at], variant, *tree[at + 1 :]] for variant in variants(member))
    elif isinstance(tree, str):
        yield from TIMES if tree.endswith("00Z") else TEXTS
    else:
        yield from NUMBERS


class Caller:
    def __init__(self, session, server):
        self.session, self.url, self.engine = session, server.url, server._engine

    async def post(self, path, body, token=KEY):
        headers = {"Authorization": f"Bearer {token}"}
        async with self.session.post(f"{self.url}/api/v1/{path}", json=body, headers=headers) as reply:
            text = await reply.text()
        assert reply.status < 500 and "internal server error" not in text, (path, ascii(body)[:500], text)
        assert self.engine.host.problem() is None
        return reply.status, text

    async def each(self, path, body, token=KEY):
        status, text = await self.post(path, body, token)
        assert status < 300, text
        for variant in variants(body):
            if "idempotency_key" in variant and variant["idempotency_key"] == body["idempotency_key"]:
                variant["idempotency_key"] = uuid4().hex
            if path == "cron" and variant["name"] == body["name"]:
                variant["name"] = uuid4().hex
            await self.post(path, variant, token)

    async def call(self, method, **args):
        status, text = await self.post("worker/calls", {"calls": [{"method": method, "args": args}]}, WORKER)
        assert status in (200, 400), text
        return json.loads(text).get("value")

    async def claimed(self, profile=PROFILE):
        await self.engine.submit(Workflow("w").step("a", "t", queue="remote", max_retries=1))
        parcels = await self.call("take", worker=profile, max_jobs=1, lease=30, wait=0)
        return parcels and {"job_id": parcels[0][0], "token": parcels[0][1]}


async def send_as_a_tenant(caller):
    job = {"task_name": "t", "payload": {"k": "v"}, "args": [1], "metadata": {"k": 1}, "idempotency_key": "k"}
    await caller.each("jobs", job | {"config": CONFIG, "delay_secs": 1})
    await caller.each("jobs", {"task_name": "t", "run_at": "2030-01-01T00:00:00Z"})
    await caller.each(
        "workflows", {"name": "w", "version": 1, "timeout": 9, "context": {"l": [1]}, "steps": STEPS}
    )
    await caller.each("cron", {"name": "n", "cron_expr": "0 0 1 1 *", "task_name": "t", "timezone": "UTC"})
    for body in variants({"step": "g", "by": "b", "reason": "r", "idempotency_key": "k"}):
        run = await caller.engine.submit(Workflow("w").gate("g"))
        await caller.post(f"workflows/{run.id}/reject", body)
    for name in ("a%00b", "%ED%A0%80", "%FF", "x" * 3000):
        await caller.post(f"queues/{name}/pause", {})
        await caller.post(f"queues/{name}/lease", {}, WORKER)


async def send_as_a_worker(caller):
    assert await caller.claimed()
    for profile in variants(PROFILE):
        if held := await caller.claimed(profile):
            await caller.call("report", outcomes=[held | {"ending": "failed"}])
    for limit in variants(LIMIT):
        await caller.claimed(PROFILE | {"tasks": [{"name": "t", "limits": [limit]}]})
    for ending in ("failed", "refused", "completed"):
        for details in variants({"error": "e", "traceback": "t", "retry_after": 1, "result": "1"}):
            await caller.call("report", outcomes=[await caller.claimed() | {"ending": ending, **details}])
    for number in NUMBERS:
        await caller.call("take", worker=PROFILE, max_jobs=1, lease=number, wait=0)
        await caller.call("heartbeat", beats=[await caller.claimed()], extend=number)
    for text in TEXTS:
        await caller.call(
            "heartbeat", beats=[await caller.claimed() | {"progress": json.dumps(text)}], extend=9
        )
        held = await caller.claimed()
        body = {"lease_token": "{job_id}.{token}".format(**held), "error": text, "retryable": False}
        await caller.post(f"jobs/{held['job_id']}/fail", body, WORKER)


async def read_everything(engine):
    counts = []
    for listing in (engine.list_jobs, engine.list_runs, engine.list_dead_letters, engine.list_schedules):
        items, cursor = [], None
        while cursor or not items:
            page = await listing(limit=100, cursor=cursor)
            assert page.items
            items, cursor = items + page.items, page.next_cursor
        counts.append(len(items))
        if listing == engine.list_runs:
            for run in items:
                assert "internal error" not in ((await engine.run(run.id).get()).error or "")
                await engine.run(run.id).history()
    return counts


async def test_awkward_text_and_numbers_in_every_field_leave_the_store_whole(location):
    async with server_on(location) as server, aiohttp.ClientSession() as session:
        caller = Caller(session, server)
        await send_as_a_tenant(caller)
        await send_as_a_worker(caller)
        before = await read_everything(caller.engine)
    async with Engine(location, passive=True) as engine:
        assert (await read_everything(engine))[1] == before[1]
    assert await admin.check(location) == []


async def test_the_longest_names_fit_every_index_together(location):
    name, queue = LONGEST_NAME, LONGEST_NAME[:128]
    app = App()
    app.task(name=name, max_retries=0)(lambda: 1 / 0)
    child = Workflow(name).step(name, name, queue=queue)
    async with Engine(location, app, tenant=name[::-1]) as engine:
        await (await engine.submit(Workflow(name).sub_workflow(name, child), idempotency_key=name)).wait()
        await (await engine.enqueue(name, queue=queue, idempotency_key=name)).wait()
        await engine.create_schedule(name, "0 0 1 1 *", name)
        assert await read_everything(engine) == [2, 2, 2, 1]
