import gzip
import zlib

import callboard
import pytest
from callboard import Limits
from callboard.transport.http import bodies
from callboard.transport.http.app import API_STATE, ROUTES
from callboard.transport.http.replies import failure_reply, rebuild_error
from multidict import CIMultiDict

from tests.transport.rig import served, step, until

JOB = b'{"task_name": "t"}'
SMALL = Limits(request_bytes=100_000)


def held(api):
    return api.server.app[API_STATE].bodies.held


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"task_name": "t",}', "not valid JSON at line 1"),
        (b'{"task_name": "\xff"}', "not valid UTF-8"),
        (b'{"task_name": "\\ud800"}', "not valid JSON"),
        (b'{"task_name": "t", "task_name": "u"}', "appears twice"),
        (b'{"task_name": "t", "payload": {"n": NaN}}', "not valid JSON"),
        (b'{"task_name": "t", "payload": {"n": 99999999999999999999}}', "does not fit in 64 bits"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"task_name": "t", "payload": {"a": ' + b"[" * 100 + b"]" * 100 + b"}}", "nested too deeply"),
        (b"[]", "must be an object"),
        (b"{}", "'task_name' is missing"),
        (b'{"task_name": "t", "paylod": {}}', "did you mean 'payload'"),
        (b'{"task_name": "t\\u0000"}', "NUL"),
        (b'{"task_name": "t", "config": {"priority": 1.5}}', "config.priority must be an integer"),
        (b'{"task_name": "t", "config": {"timeout": 1, "timeout_secs": 2}}', "mean the same"),
        (b'{"task_name": "t", "run_at": "soon"}', "'soon' is not a time"),
        (b'{"task_name": "t", "run_at": "0001-01-01T00:00:00+10:00"}', "run_at must be in the years"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_body_gets_a_400_that_names_the_cause(api, data, cause):
    status, error = (await api.send("POST", "jobs", data=data)).error
    assert status == 400 and error.startswith("validation error: ") and cause in error
    assert (await api.get("stats"))["jobs_created"] == held(api) == 0


async def test_every_route_with_a_body_refuses_one_of_the_wrong_shape(api):
    for route in (route for route in ROUTES if route.body):
        client = api.worker if route.audience == "worker" else api
        for data in (b"{", b"null", b"[1]", b'"text"', b'{"unheard_of": 1}'):
            assert (await client.send(route.method, route.path, data=data)).status == 400, (route.path, data)


async def test_a_bad_graph_is_an_invalid_workflow(api):
    status, error = (await api.send("POST", "workflows", {"name": "w", "steps": [step("a", "a")]})).error
    assert status == 400 and error.startswith("invalid workflow: ")


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("stat=failed", "did you mean 'state'"),
        ("state=faild", "'failed'"),
        ("limit=many", "limit cannot be 'many'"),
        ("limit=1&limit=2", "twice"),
        ("view=ful", "view cannot be"),
        ("created_after=today", "is not a time"),
    ],
)
async def test_a_bad_query_gets_a_400_that_names_the_cause(api, query, cause):
    status, error = (await api.send("GET", f"jobs?{query}")).error
    assert status == 400 and cause in error


async def test_unknown_routes_methods_and_media_types_get_json_too(api):
    assert (await api.send("GET", "/nowhere")).error == (404, "route not found: GET /nowhere")
    assert (await api.send("GET", "no%0Awhere")).status == 404
    wrong = await api.send("PUT", "jobs")
    assert wrong.error[0] == 405 and "POST" in wrong.headers["Allow"]
    for headers in ({"Content-Type": "text/plain"}, {"Content-Encoding": "br"}):
        assert (await api.send("POST", "jobs", data=JOB, headers=headers)).error[0] == 415
    await api.post("jobs", data=JOB, headers={"Content-Type": "Application/JSON; charset=utf-8"})


async def test_a_body_from_a_file_with_a_byte_order_mark_is_read(api):
    id = (await api.post("jobs", data='{"task_name": "naïve"}\r\n'.encode("utf-8-sig")))["job_id"]
    assert (await api.get(f"jobs/{id}"))["task_name"] == "naïve"


async def test_an_oversized_body_is_refused_before_it_is_read():
    async def endless():
        for _ in range(20):
            yield b" " * 10_000

    async with served(limits=SMALL) as api:
        reader, writer = await api.raw("POST", "jobs", length=10**9)
        assert b" 413 " in await reader.readline()
        writer.close()
        status, error = (await api.send("POST", "jobs", data=endless())).error
        assert status == 413 and "request_bytes" in error and held(api) == 0


async def test_compressed_bodies_are_read_within_the_same_limit():
    async with served(limits=SMALL) as api:

        async def send(data, encoding="gzip"):
            return await api.send("POST", "jobs", data=data, headers={"Content-Encoding": encoding})

        assert (
            (await send(gzip.compress(JOB))).status
            == (await send(zlib.compress(JOB), "deflate")).status
            == 201
        )
        status, error = (await send(gzip.compress(b" " * 20_000_000 + JOB))).error
        assert status == 413 and "after decompression" in error
        for broken in (JOB, gzip.compress(JOB)[:-5], gzip.compress(JOB) + b"more"):
            status, error = (await send(broken)).error
            assert status == 400 and "cut short or wrongly encoded" in error
        assert held(api) == 0


async def test_the_bodies_held_at_once_are_bounded_but_small_ones_get_through():
    async with served(limits=SMALL) as api:
        uploads = [await api.raw("POST", "jobs", b" " * 99_999, length=100_000) for _ in range(4)]
        await until(lambda: held(api) == 4 * 99_999)
        refused = await api.send("POST", "jobs", data=JOB.ljust(50_000))
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        await api.enqueue()
        for _, writer in uploads:
            writer.close()
        await until(lambda: held(api) == 0)
        await api.post("jobs", data=JOB.ljust(50_000))


async def test_a_body_that_never_arrives_times_out(api, monkeypatch):
    monkeypatch.setattr(bodies, "READ_TIMEOUT", 0.01)
    reader, writer = await api.raw("POST", "jobs", b"{", length=10)
    assert b" 408 " in await reader.readline() and held(api) == 0
    writer.close()


async def test_a_closed_engine_is_a_503_with_retry_after(api):
    await api.engine.close()
    for path in ("jobs", "/health", "/ready"):
        reply = await api.send("GET", path)
        assert (reply.error, reply.headers["Retry-After"]) == ((503, "the engine is closed"), "1")


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (callboard.InvalidInput("bad"), 400),
        (callboard.WorkflowError("invalid workflow: twice"), 400),
        (callboard.EncodingError("naïve"), 400),
        (callboard.NotFound("job not found: 1"), 404),
        (callboard.Conflict("no", "already_decided"), 409),
        (callboard.Unavailable("later"), 503),
        (callboard.OutcomeUnknown("perhaps"), 503),
        (callboard.StoreError("damaged"), 503),
    ],
)
def test_an_exception_is_rebuilt_exactly_from_its_reply(error, status):
    reply = failure_reply(error)
    rebuilt = rebuild_error(reply.status, reply.headers, reply.body)
    assert (reply.status, type(rebuilt), str(rebuilt), vars(rebuilt)) == (
        status,
        type(error),
        str(error),
        vars(error),
    )


def test_a_bug_is_logged_and_not_shown(caplog):
    reply = failure_reply(KeyError("private"))
    assert reply.status == 500 and b"private" not in reply.body and "private" in caplog.text


def test_a_proxys_error_leaves_the_outcome_unknown():
    assert type(rebuild_error(502, CIMultiDict(), b"<html>")) is callboard.OutcomeUnknown
