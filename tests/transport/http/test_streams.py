import asyncio
import socket

import anyio
from callboard.transport.http import sse
from callboard.transport.http.app import API_STATE

from tests.transport.rig import next_event, remaining_events, step, until


def watchers(api):
    return api.engine.host.hub.changes.waiting


def waits(api):
    return api.server.app[API_STATE].waits


async def test_a_jobs_stream_sends_each_status_and_closes(api):
    id = await api.enqueue()
    async with api.open("GET", f"jobs/{id}/events", headers={"Accept": "application/json"}) as stream:
        assert stream.content_type == "text/event-stream"
        assert await next_event(stream) == {"event": "status", "data": await api.get(f"jobs/{id}")}
        (lease,) = await api.lease()
        assert (await next_event(stream))["data"]["status"] == "running"
        await api.report("complete", lease, result={"text": "two\n\nlines"})
        assert [each["data"]["result"] for each in await remaining_events(stream)] == [
            {"text": "two\n\nlines"}
        ]


async def test_a_runs_stream_sends_snapshots_and_closes(api):
    id = await api.submit(step("a"), step("b", "a"))
    async with api.open("GET", f"workflows/{id}/events") as stream:
        steps = (await api.get(f"workflows/{id}/steps"))["steps"]
        assert (await next_event(stream))["data"] == {"workflow_id": id, "status": "running", "steps": steps}
        await api.lease()
        assert (await next_event(stream))["data"]["steps"][0]["status"] == "running"
        await api.post(f"workflows/{id}/cancel")
        assert [each["data"]["status"] for each in await remaining_events(stream)] == ["cancelled"]


async def test_the_full_stream_is_the_history_and_can_be_resumed(api):
    id = await api.submit(step("each", fan_out={"path": "list"}), context={"list": list(range(300))})
    async with api.open("GET", f"workflows/{id}/events", view="full") as stream:
        await api.finish()
        await api.post(f"workflows/{id}/cancel")
        *events, end = await remaining_events(stream)
    history = (await api.get(f"workflows/{id}/history"))["events"]
    assert events == [{"id": str(each["number"]), "event": "history", "data": each} for each in history]
    assert end == {"event": "end", "data": {"state": "cancelled"}}
    async with api.open(
        "GET", f"workflows/{id}/events?view=full&after=2", headers={"Last-Event-ID": "7"}
    ) as stream:
        assert await remaining_events(stream) == [*events[7:], end]


async def test_a_large_runs_snapshots_are_spaced_by_its_size(api, monkeypatch):
    monkeypatch.setattr(sse, "SNAPSHOT_STEPS_PER_SECOND", 0.5)
    id = await api.submit(step("s0"), *(step(f"s{n}", f"s{n - 1}") for n in range(1, 50)))
    async with api.open("GET", f"workflows/{id}/events") as stream:
        for _ in range(50):
            await api.finish()
        # A hundred changes, and yet the end is not kept waiting.
        assert [each["data"]["status"] for each in await remaining_events(stream)] == ["running", "completed"]


async def test_a_quiet_stream_has_heartbeats_and_a_limited_life(api, monkeypatch):
    monkeypatch.setattr(sse, "HEARTBEAT_EVERY", 0.01)
    id = await api.enqueue()
    async with api.open("GET", f"jobs/{id}/events") as stream:
        await next_event(stream)
        assert await stream.content.readuntil(b"\n\n") == b": keep-alive\n\n"
    await until(lambda: not waits(api) and not watchers(api))
    monkeypatch.setattr(sse, "LONGEST_STREAM", 0.3)
    async with api.open("GET", f"jobs/{id}/events") as stream:
        assert len(await remaining_events(stream)) == 1


async def test_an_unknown_id_is_an_ordinary_error(api):
    for path in ("jobs/x/events", "workflows/x/events", "workflows/x/events?view=full"):
        assert (await api.send("GET", path)).status == 404
    id = await api.enqueue()
    async with api.open("HEAD", f"jobs/{id}/events") as reply:
        assert reply.status == 200 and not waits(api)


async def test_a_stalled_reader_holds_little_memory_and_does_not_delay_shutdown(api):
    id = await api.submit(*(step(f"{n:01000}", task_name="t") for n in range(2000)))
    await api.post(f"workflows/{id}/cancel")
    _, writer = await api.raw("GET", "whoami")
    await until(lambda: len(_transports(api)) == 2)
    transport = _transports(api)[-1]
    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    writer.transport.pause_reading()
    writer.write(f"GET /api/v1/workflows/{id}/events?view=full HTTP/1.1\r\nHost: x\r\n".encode())
    writer.write(b"Authorization: Bearer ours\r\n\r\n")
    await until(transport.get_write_buffer_size)
    for _ in range(100):
        await api.get("whoami")
    # The whole history is over 4 MB.
    assert transport.get_write_buffer_size() < 500_000
    api.server.app[API_STATE].stop()
    await until(transport.is_closing)
    writer.close()


def _transports(api):
    return [connection.transport for connection in api.server._runner.server.connections]


async def test_shutdown_ends_streams_and_long_polls(api):
    run = await api.submit(step("ask", gate={}))
    async with api.open("GET", f"workflows/{run}/events", view="full") as stream:
        polls = asyncio.gather(
            api.lease(wait_secs=30), api.get(f"workflows/{run}/history", after=99, wait=60)
        )
        await until(lambda: len(waits(api)) == 3)
        with anyio.fail_after(20):
            await api.server.close()
            assert await polls == [[], {"events": []}]
            assert {each["event"] for each in await remaining_events(stream)} == {"history"}
