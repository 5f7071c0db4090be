"""The routes as any HTTP client may call them."""

import asyncio
import json

import aiohttp
import pytest
from callboard import Workflow
from callboard.actors.service.admin import LocalService
from callboard.transport.rpc import server
from callboard.transport.rpc.protocol import SERVICE

from tests.behaviour.stage import PATIENCE
from tests.transport.rpc.rig import KEY, READER, STRANGER, WORKER

ONE = Workflow("w").step("a", "work").build()


@pytest.fixture
async def post(rig):
    async def post(*calls, token=KEY, path="/calls", **more):
        """Gives each call's answer, or the status if the request is refused."""
        body = {"calls": [{"method": name, "args": args} for name, args in calls], **more}
        headers = {"Authorization": f"Bearer {token}"}
        async with session.post(f"{rig.server.url}/api/v1{path}", json=body, headers=headers) as reply:
            if reply.status != 200:
                return reply.status
            answers = sorted(
                map(json.loads, (await reply.read()).splitlines()), key=lambda each: each["call"]
            )
            return [each.get("error") or each["value"] for each in answers]

    async with aiohttp.ClientSession() as session:
        yield post


def job(**fields):
    return "enqueue", {"jobs": [{"task": "work"}, {"task": "work", **fields}]}


def run(**fields):
    return "submit", {"run": {"definition": ONE.digest, "context": {}, **fields}}


def task(**fields):
    return "declare_tasks", {"tasks": [{"name": "work", **fields}]}


BAD = [
    (job(payload="{oops"), "not valid JSON"),
    (job(payload='{"a":1},"b":{}'), "not valid JSON"),
    (job(payload="[]"), "must be a JSON object"),
    (job(payload='{"a":NaN}'), "not valid JSON"),
    (job(payload='{"a":1,"a":2}'), "appears twice"),
    (job(payload=f'{{"a":{2**64}}}'), "64 bits"),
    (job(payload='{"a":"\\ud800"}'), "not valid JSON"),
    (job(payload='{"a":' + "[" * 100 + "]" * 100 + "}"), "value_depth"),
    (job(metadata=json.dumps({"a": "x" * 2**22})), "inline_bytes"),
    (job(args="{}"), "must be a JSON array"),
    (job(task="a\0"), "NUL"),
    (job(options=[["timeout", -1]]), "timeout must be"),
    (job(options=[["colour", 1]]), "unknown option"),
    (job(delay=1e300), "delay must be"),
    (job(run_at=1e300), "run_at must be"),
    (job(idempotency_key=" "), "blank"),
    (job(priority=1), "priority"),
    (("enqueue", {"jobs": [{"task": "work"}] * 1001}), "batch_jobs"),
    (run(context={"a": "oops"}), "the context, at 'a'"),
    (run(metadata="1"), "must be a JSON object"),
    (run(queue="a b"), "whitespace"),
    (task(options=[["max_retries", "many"]]), "max_retries"),
    (task(limits=[{"name": "l", "rate": [1, 0]}]), "period"),
    (task(limits=[{"name": "l", "concurrent": 0}]), "concurrent"),
    (("decide", {"run_id": "x", "step": "a", "decision": {"approved": True, "data": ""}}), "empty"),
    (("list_runs", {"where": {"created_after": "2030-01-01T00:00:00"}}), "time zone"),
    (("list_runs", {"where": {"limit": "5"}}), "integer"),
    (("wait_run", {"run_id": "x", "timeout": -1}), "timeout must be"),
    (("create_schedule", {"schedule": {"name": "s", "cron": "* * * * *"}}), "either a task or a workflow"),
    (("get_run", {}), "run_id"),
    (("_run", {"run_id": "x"}), "no call '_run'"),
    (("take", {"worker": "w", "max_jobs": 1, "lease": 1, "wait": 0}), "no call 'take'"),
]


async def test_each_bad_call_names_its_cause_and_stores_nothing(rig, post):
    spaced = job(payload='{ "a" :\n1.50 }')
    *errors, ids = await post(*(call for call, _ in BAD), spaced, definitions={ONE.digest: ONE.graph_text})
    for error, (_, cause) in zip(errors, BAD, strict=True):
        assert error["kind"] in ("InvalidInput", "EncodingError")
        assert cause in error["message"]
    stats = await rig.engine.stats()
    assert (stats.jobs, stats.runs, await rig.engine.list_tasks()) == ({"pending": 2}, {}, [])
    assert (await rig.engine.job(ids[1]).get()).payload == {"a": 1.5}


async def test_a_request_of_the_wrong_shape_or_token_is_refused_whole(post):
    assert await post(*[("stats", {})] * 1001) == await post(("stats", [])) == 400
    assert await post(calls=[{"method": "stats", "tenant": "another"}]) == 400
    assert await post(token="wrong") == 401
    assert await post(token=WORKER) == await post(path="/worker/calls") == 403
    assert await post(token=WORKER, path="/peer/calls") == 404
    assert "no call 'stats'" in (await post(("stats", {}), token=WORKER, path="/worker/calls"))[0]["message"]


async def test_a_slow_call_is_kept_alive_as_a_wait_is(rig, monkeypatch):
    counted = asyncio.Event()
    monkeypatch.setattr(server, "KEEP_ALIVE_EVERY", 0.01)
    monkeypatch.setattr(LocalService, "stats", lambda _: counted.wait())
    body, headers = {"calls": [{"method": "stats"}]}, {"Authorization": f"Bearer {KEY}"}
    async with (
        asyncio.timeout(PATIENCE),
        aiohttp.request("POST", f"{rig.server.url}/api/v1/calls", json=body, headers=headers) as reply,
    ):
        assert await reply.content.readexactly(2) == b"\n\n"
        counted.set()
        assert json.loads(await reply.content.read()) == {"call": 0, "value": True}


async def test_a_read_only_key_is_refused_every_call_that_changes_anything(post):
    answers = dict(zip(SERVICE, await post(*((name, {}) for name in SERVICE), token=READER), strict=True))
    refused = {name for name, answer in answers.items() if "AccessDenied" in str(answer)}
    verbs = ("declare", "submit", "cancel", "pause", "resume", "retry", "decide", "enqueue", "replay", "set")
    assert refused >= {name for name in SERVICE if name.startswith((*verbs, "clear", "create", "delete"))}
    assert refused.isdisjoint({"get_run", "wait_job", "list_jobs", "history", "stats"})


async def test_a_digest_serves_only_the_tenant_that_sent_its_graph(post):
    (never_sent,) = await post(run(), token=STRANGER)
    assert never_sent["reason"] == "unknown_definition"
    await post(run(), definitions={ONE.digest: ONE.graph_text})
    assert isinstance((await post(run()))[0], str)
    assert await post(run(), token=STRANGER) == [never_sent]
    other = Workflow("other").step("a", "work").build().graph_text
    (forged,) = await post(run(), token=STRANGER, definitions={ONE.digest: other})
    assert "does not match its digest" in forged["message"]


async def test_a_bad_outcome_fails_its_own_job_and_a_stale_one_changes_nothing(rig, post):
    async def work(*calls):
        return await post(*calls, token=WORKER, path="/worker/calls")

    bad, good, stale = await rig.engine.enqueue_many("work", [{}] * 3)
    await work(("take", {"worker": {"id": "w"}, "max_jobs": 3, "lease": 30, "wait": 0}))
    outcomes = [
        {"job_id": job.id, "token": token, "ending": "completed", "result": result}
        for job, token, result in [(bad, 1, "{oops"), (good, 1, "5"), (stale, 2, "5")]
    ]
    assert await work(("report", {"outcomes": outcomes})) == [["held", "held", "stale"]]
    assert [(await each.get()).state for each in (bad, good, stale)] == ["failed", "completed", "running"]
    assert "the result is not valid JSON" in (await bad.get()).error

    def enqueue(worker, tenant):
        return "enqueue_for", {"worker_id": worker, "tenant": tenant, "jobs": [{"task": "t"}], "call_id": "1"}

    ids, *refusals = await work(enqueue("w", "default"), enqueue("w", "another"), enqueue("idle", "default"))
    assert (len(ids), [each["kind"] for each in refusals]) == (1, ["AccessDenied"] * 2)
