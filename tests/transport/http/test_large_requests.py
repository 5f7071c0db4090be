"""Large requests and replies are handled off the loop, and give what small ones would."""

import threading

import orjson
import pytest
from callboard import Client, Workflow
from callboard.transport.rpc import connection
from callboard.workflow import json_pieces
from callboard.workflow.formats import parse
from callboard.workflow.values import codec

from tests.transport.rig import step

WIDTH = 1100


@pytest.fixture
def work(monkeypatch):
    """For each parse and compilation: whether the loop did it, and its size."""
    done = []

    def watch(module, name, size):
        real = getattr(module, name)

        def watched(*values):
            done.append((name, threading.current_thread() is threading.main_thread(), size(*values)))
            return real(*values)

        monkeypatch.setattr(module, name, watched)

    watch(codec, "may_be_inexact", lambda data, _: len(data))
    watch(parse, "assemble", lambda _, drafts, __: len(drafts))
    return done


async def test_a_repeated_key_at_the_end_is_found_a_piece_at_a_time(api, work):
    body = b'{"task_name":"x","payload":{"v":[' + b'{"a":1},' * 40_000 + b'{"a":1,"a":2}]}}'
    status, error = (await api.send("POST", "jobs", data=body)).error
    assert status == 400 and error.endswith(
        f"column {len(body) - 8}: the key 'a' appears twice in one object"
    )
    assert len(work) > 4
    assert all(not on_loop and size < json_pieces.PIECE_BYTES + 200 for _, on_loop, size in work)


async def test_a_large_payload_is_stored_whole(api):
    payload = {"v": [{"n": n} for n in range(25_000)], **{f"k{n}": n for n in range(25_000)}}
    async with api.open("GET", f"jobs/{await api.enqueue(payload=payload)}") as reply:
        assert (await reply.json())["payload"] == payload


async def test_very_many_unknown_keys_give_one_error(api):
    keys = {f"k{n}": 1 for n in range(20_000)}
    for body in ({"task_name": "x", **keys}, {"task_name": "x", "config": keys}):
        status, error = (await api.send("POST", "jobs", body)).error
        assert status == 400 and "unknown key 'k0'" in error


async def test_a_large_definition_is_compiled_off_the_loop_and_its_run_read_back(api, work, monkeypatch):
    monkeypatch.setattr(connection, "_LARGE_ANSWER", 1000)
    names = [f"{n:0200}" for n in range(WIDTH)]
    steps = [step(name, *names[n - 1 : n], task_name="t") for n, name in enumerate(names)]
    id = await api.submit(*steps)
    assert ("assemble", False, WIDTH) in work and not any(on_loop for _, on_loop, _ in work)
    async with api.open("GET", f"workflows/{id}", view="full") as reply:
        assert list((await reply.json())["steps"]) == names

    workflow = Workflow.from_json(orjson.dumps({"name": "other", "steps": steps}))
    async with Client(api.url, "ours") as client:
        work.clear()
        run = await client.submit(workflow)
        assert ("assemble", False, WIDTH) in work and not any(on_loop for _, on_loop, _ in work)
        assert await run.get() == await api.engine.run(run.id).get()

    cycle = [step(names[0], names[-1], task_name="t"), *steps[1:]]
    status, error = (await api.send("POST", "workflows", {"name": "cycle", "steps": cycle})).error
    assert status == 400 and "it is in a cycle" in error


async def test_a_calls_jobs_are_counted_before_their_shapes_are_checked(api):
    calls = [{"method": "enqueue", "args": {"jobs": [None] * 1001}}]
    async with api.open("POST", "calls", {"calls": calls}) as reply:
        assert "batch_jobs" in orjson.loads(await reply.read())["error"]["message"]
