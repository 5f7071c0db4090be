import asyncio

import aiohttp
import pytest
from aiohttp import web
from callboard import Client, Engine, Limits
from callboard.server import Credentials, mount

from tests.transport.rig import KEYS, WORKER, Http, served, step, until

BODIES = {"heartbeat": {"extend_secs": 30}, "complete": {"result": {"late": True}}, "fail": {"error": "late"}}
AT_ONCE = {"retry_delay_secs": 0}


async def answers(api, lease):
    return [(await api.report(verb, lease, **body)).status for verb, body in BODIES.items()]


def polls(api):
    return len(api.engine.host.hub.dispatcher.claims)


async def test_a_stale_token_changes_nothing(api):
    id = await api.enqueue(config=AT_ONCE)
    (old,) = await api.lease()
    await api.report("fail", old, error="first")
    (new,) = await api.lease()
    before = await api.get(f"jobs/{id}", view="full")
    assert await answers(api, old) == [409, 409, 409]
    assert await api.get(f"jobs/{id}", view="full") == before
    assert (await api.report("complete", new)).status == 204
    job = await api.get(f"jobs/{id}")
    assert (job["result"], job["error_message"], job["retry_count"], job["delivery_count"]) == (
        {},
        "first",
        1,
        2,
    )
    assert job["next_retry_at"] == job["scheduled_at"]


async def test_only_the_very_token_of_a_job_is_valid_for_it(api):
    await api.enqueue(), await api.enqueue()
    first, second = await api.lease(max_jobs=2)
    id = first["job"]["id"]
    for token in (
        second["lease_token"],
        "",
        "1",
        ".1",
        f"{id}.01",
        f"{id}.-1",
        f"{id}.²",
        f"{id}.{'9' * 5000}",
    ):
        assert await answers(api, {**first, "lease_token": token}) == [409, 409, 409]
    assert (await api.report("heartbeat", first, extend_secs=-5)).json == {"status": "running"}


async def test_a_job_that_is_not_running_is_answered_by_its_state(api):
    id = await api.enqueue()
    assert await answers(api, {"job": {"id": id}, "lease_token": "any"}) == [200, 409, 409]
    (lease,) = await api.lease()
    await api.report("fail", lease, error="again")
    assert await answers(api, lease) == [200, 409, 409]
    assert (await api.report("heartbeat", lease, extend_secs=1)).json == {"status": "retrying"}
    await api.post(f"jobs/{id}/cancel")
    assert await answers(api, lease) == [200, 204, 204]
    assert (await api.get(f"jobs/{id}"))["status"] == "cancelled"
    assert await answers(api, {"job": {"id": "nothing"}, "lease_token": "any"}) == [404, 404, 404]


async def test_a_long_poll_is_answered_by_the_first_job(api):
    poll = asyncio.create_task(api.lease(wait_secs=30, max_jobs=10))
    await until(lambda: polls(api))
    id = await api.enqueue()
    assert [lease["job"]["id"] for lease in await poll] == [id]
    # The connection is as good as before.
    assert await api.lease(wait_secs=0.01) == []


async def abandon_a_poll(api, how):
    _, writer = await api.worker.raw("POST", "queues/default/lease", b'{"wait_secs": 30}')
    await until(lambda: polls(api))
    getattr(writer.transport, how)()
    await until(lambda: not polls(api))
    id = await api.enqueue()
    job = await api.get(f"jobs/{id}")
    assert (job["status"], job["delivery_count"]) == ("pending", 0)
    writer.close()


@pytest.mark.parametrize("how", ["close", "abort", "write_eof"])
async def test_a_poll_whose_client_has_gone_takes_no_job(api, how):
    await abandon_a_poll(api, how)


@pytest.mark.parametrize("cancellation", [False, True])
async def test_nor_does_it_when_mounted_in_an_application(cancellation):
    app, engine = web.Application(), Engine(":memory:")
    mount(app, engine, Credentials(KEYS, worker_token=WORKER), prefix="/jobs")
    runner = web.AppRunner(app, handler_cancellation=cancellation)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        async with aiohttp.ClientSession() as session:
            await abandon_a_poll(
                Http(session, f"http://127.0.0.1:{runner.addresses[0][1]}/jobs", engine), "close"
            )
    finally:
        await runner.cleanup()


async def test_a_job_claimed_just_as_its_client_leaves_is_handed_back_at_no_cost(api):
    _, writer = await api.worker.raw("POST", "queues/default/lease", b'{"wait_secs": 30}')
    await until(lambda: polls(api))
    writer.transport.abort()
    job = await api.engine.enqueue("work")
    (lease,) = await api.lease(wait_secs=10)
    assert (lease["job"]["id"], lease["job"]["retry_count"]) == (job.id, 0)


async def test_tenants_take_turns(api):
    await api.post("jobs/batch", {"jobs": [{"task_name": "work"}] * 50})
    await api.using("theirs").post("jobs/batch", {"jobs": [{"task_name": "work"}] * 3})
    tenants = [(await api.finish())["tenant_id"] for _ in range(8)]
    assert tenants == ["default", "other"] * 3 + ["default"] * 2


async def test_a_job_carries_its_context_and_its_positional_values(api):
    run = await api.submit(
        step("each", fan_out={"path": "list"}, payload={"_context": "mine", "a": None}),
        step("sum", "each", fan_in=True, args=["x"]),
        context={"list": [5]},
    )
    item = await api.finish(n=1)
    assert item["payload"] == {"a": None, "item": 5, "_index": 0, "_context": {"list": [5]}}
    assert item["metadata"] == {"fan_out_index": 0, "fan_out_total": 1}
    total = await api.finish()
    context = {"list": [5], "each": {"results": [{"n": 1}]}}
    assert total["payload"] == {"_args": [[{"n": 1}], "x"], "_context": context}
    assert (total["workflow_id"], total["workflow_step_id"]) == (run, "sum")
    assert (await api.get(f"jobs/{total['id']}"))["payload"] == total["payload"]
    assert await api.get(f"jobs/{total['id']}/context") == context

    await api.submit(step("alone"))
    assert (await api.finish())["payload"] == {}


async def test_large_contexts_arrive_whole(api):
    context = {"text": "é" * 400_000, "list": [1, 2, 3]}
    await api.submit(step("each", fan_out={"path": "list"}), context=context)
    assert [lease["job"]["payload"]["_context"] for lease in await api.lease(max_jobs=3)] == [context] * 3


async def test_a_context_past_the_limit_fails_its_job_with_that_cause():
    async with served(limits=Limits(remote_context_bytes=1000)) as api:
        run = await api.submit(step("big"), context={"text": "é" * 600})
        small = await api.enqueue()
        assert [lease["job"]["id"] for lease in await api.lease(max_jobs=2)] == [small]
        failed = await api.get(f"workflows/{run}")
        assert failed["status"] == "failed"
        assert "remote_context_bytes" in failed["error_message"]


@pytest.mark.parametrize(
    ("value", "cause"), [("x" * 2000, "value_bytes"), (2**70, "does not fit in 64 bits")]
)
async def test_a_result_that_cannot_be_stored_fails_its_job_once(value, cause):
    async with served(limits=Limits(value_bytes=1000)) as api:
        id = await api.enqueue()
        (lease,) = await api.lease()
        stale = await api.report("complete", {**lease, "lease_token": f"{id}.7"}, result={"value": value})
        assert (stale.status, (await api.get(f"jobs/{id}"))["status"]) == (409, "running")
        status, error = (await api.report("complete", lease, result={"value": value})).error
        job = await api.get(f"jobs/{id}")
        assert (status, job["status"], job["retry_count"]) == (400, "failed", 0)
        assert cause in error and cause in job["error_message"]


async def test_the_full_view_of_a_lease_and_of_a_failure(api):
    await api.submit(step("a", args=[1]), context={"x": 1})
    (lease,) = (await api.worker.post("queues/default/lease", view="full"))["jobs"]
    assert (lease["context"], lease["job"]["args"], lease["job"]["payload"]) == ({"x": 1}, [1], {})
    await api.report("fail", lease, error="a\0b", traceback="line 1")
    (attempt,) = (await api.get(f"jobs/{lease['job']['id']}", view="full"))["attempts"]
    assert (attempt["error"], attempt["traceback"]) == ("a\\x00b", "line 1")
    (worker,) = (await api.get("workers"))["workers"]
    assert (worker["id"], worker["queues"]) == (attempt["worker"], ["default"])


async def report_bytes(api, verb, rest):
    """Leases a new job, and reports on it with a body that ends in `rest`. Gives the status and the job."""
    id = await api.enqueue()
    (lease,) = await api.lease(max_jobs=1.0)
    data = b'{"lease_token": "%s", %s' % (lease["lease_token"].encode(), rest)
    reply = await api.worker.send("POST", f"jobs/{id}/{verb}", data=data)
    return reply.status, await api.engine.job(id).get()


async def test_a_result_may_be_any_json(api):
    for text, result in [(b"[1, 2]", [1, 2]), (b'"ok"', "ok"), (b"0", 0), (b"false", False), (b"null", {})]:
        status, job = await report_bytes(api, "complete", b'"result": %s}' % text)
        assert (status, job.state, repr(job.result)) == (204, "completed", repr(result))


async def test_an_error_that_was_cut_inside_an_emoji_is_recorded(api):
    for cut, shown in [(rb"\ud83d", r"\ud83d"), ("🙂".encode()[:2], "\ufffd"), (b"\n", "\n")]:
        status, job = await report_bytes(api, "fail", b'"error": "no %s", "traceback": "%s"}' % (cut, cut))
        assert (status, job.state, job.error) == (204, "retrying", f"no {shown}")


async def test_no_refused_report_leaves_its_job_running():
    large = b"x" * 6000
    async with served(limits=Limits(request_bytes=5000)) as api:
        for verb, rest, status, state, cause in [
            ("complete", b'"result": {"mean": NaN}}', 400, "failed", "NaN"),
            ("complete", rb'"result": "\ud83d"}', 400, "failed", "not valid JSON"),
            ("complete", b'"reslt": {}}', 400, "failed", "did you mean 'result'"),
            ("complete", b'"result": ' + b"[" * 2000, 400, "failed", "nested too deeply"),
            ("complete", b'"result": "%s"}' % large, 413, "failed", "request_bytes"),
            ("fail", b'"error": {"code": 7}}', 400, "retrying", '{"code": 7}'),
            ("fail", b'"error": null, "retryable": false}', 400, "failed", "error must be a string"),
            ("fail", b'"error": "no stock %s"}' % large, 413, "retrying", "no stock"),
        ]:
            answer, job = await report_bytes(api, verb, rest)
            assert (answer, job.state) == (status, state) and cause in job.error, rest[:50]


@pytest.mark.parametrize("name", [".", "..", "a/../b", "pause"])
async def test_a_queue_of_any_name_is_paused_resumed_and_leased_from(api, name):
    id, queue = await api.enqueue(config={"queue": name}), {"queue": name}
    assert (await api.post("queues/pause", queue))["paused"]
    assert await api.worker.post("queues/lease", queue) == {"jobs": []}
    assert not (await api.post("queues/resume", queue))["paused"]
    (lease,) = (await api.worker.post("queues/lease", queue))["jobs"]
    assert lease["job"]["id"] == id


@pytest.mark.parametrize("name", [".", "..", "a/../b"])
async def test_a_client_needs_no_path_for_a_name(api, name):
    async with Client(api.url, "ours") as client:
        await client.pause_queue(name)
        await client.create_schedule(name, "0 0 1 1 *", "work")
        await client.pause_schedule(name)
        assert [(queue.name, queue.paused) for queue in await client.list_queues()] == [(name, True)]
    (schedule,) = (await api.get("cron"))["crons"]
    assert (schedule["name"], (await api.get(f"cron/{schedule['id']}"))["enabled"]) == (name, False)
