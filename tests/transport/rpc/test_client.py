import asyncio
import shutil
import socket
import subprocess
from contextlib import aclosing
from functools import partial

import anyio
import pytest
from aiohttp import UnixConnector, web
from callboard import (
    AccessDenied,
    Client,
    Engine,
    InvalidInput,
    Limits,
    NotFound,
    OutcomeUnknown,
    Unavailable,
    Workflow,
    blocking,
)
from callboard.actors.contract.requests import NewJob
from callboard.server import Credentials, mount, tls_context
from callboard.transport.http.app import create_app
from callboard.transport.rpc.connection import Connection
from callboard.transport.rpc.endpoint import Endpoint
from callboard.transport.rpc.proxy import RemoteHost
from callboard.transport.rpc.retry import RepeatingHost
from callboard.transport.rpc.routes import PEER_ROUTES

from tests.behaviour.stage import PATIENCE, Stage, finish
from tests.transport.rpc.rig import KEY, READER, STRANGER, WORKER, server_on, until

GATED = Workflow("gated").gate("the_review").build()


async def listening(rig, app, path=None):
    runner = web.AppRunner(app)
    await runner.setup()
    rig.stack.push_async_callback(runner.cleanup)
    await (web.UnixSite(runner, path) if path else web.TCPSite(runner, "127.0.0.1", 0)).start()
    return path or f"http://127.0.0.1:{runner.addresses[0][1]}"


async def test_a_subclass_of_str_that_the_leader_was_given_reaches_a_client(rig):
    class Text(str):
        pass

    run = await rig.engine.submit(GATED, idempotency_key=Text("once"))
    assert (await (await rig.client()).run(run.id).get()).idempotency_key == "once"


async def test_every_view_equals_the_engines_own(rig):
    stage, client, engine = Stage(), await rig.client(), rig.engine
    stage.broken.add("bad")
    await rig.worker(stage.app)
    odd = {"big": [2**64 - 1, -(2**63), 2**53 + 1], "real": [1.0, -0.0, 5e-324], "text": '\0\n"\\😀\u2028'}
    workflow = Workflow("w").fan_out("each", "work", items_from="big").gate("go", timeout=60)
    run = await client.submit(workflow.step("bad", "work", on_failure="continue"), odd, metadata=odd)
    await run.approve("go", odd, by="someone")
    view = await run.wait(PATIENCE)
    assert repr({name: view.context[name] for name in odd}) == repr(view.metadata) == repr(odd)
    assert type(view.state) is type((await engine.run(run.id).get()).state)
    await client.submit(GATED)
    await client.create_schedule("nightly", "0 3 * * *", GATED, context=odd)
    await client.create_schedule("hourly", "0 * * * *", "work", payload=odd, priority=3)
    for name in ("runs", "jobs", "gates", "dead_letters", "queues", "schedules", "tasks"):
        ours = await getattr(client, f"list_{name}")()
        assert getattr(ours, "items", ours)
        assert ours == await getattr(engine, f"list_{name}")()
    assert (view, await run.history()) == (await engine.run(run.id).get(), await engine.run(run.id).history())
    assert (await run.definition()).to_json() == workflow.build().to_json()
    assert await client.stats() == await engine.stats()


async def test_a_burst_shares_requests_and_a_definition_is_sent_once(rig):
    client = await rig.client()
    rig.relay.records = True
    runs = await asyncio.gather(*(client.submit(GATED) for _ in range(900)))
    await client.submit(GATED)
    assert len({run.id for run in runs}) == 900
    assert (rig.relay.sent.count(b"POST "), rig.relay.sent.count(b"the_review")) == (2, 1)


async def test_a_long_wait_and_a_bad_call_hold_up_nothing_that_came_with_them(rig):
    client = await rig.client()
    run = await client.submit(GATED)
    rig.relay.records = True
    waiting, missing, read = map(asyncio.create_task, (run.wait(), client.run("x").get(), run.get()))
    assert (await read).state == "running"
    with pytest.raises(NotFound):
        await missing
    assert (rig.relay.sent.count(b"POST "), waiting.done()) == (1, False)
    await run.approve("the_review")
    assert (await waiting).state == "completed"


async def test_waits_that_begin_one_by_one_do_not_keep_a_connection_each(rig):
    client, waits = await rig.client(), []
    runs = await asyncio.gather(*(client.submit(GATED) for _ in range(80)))
    for run in runs:
        waits.append(asyncio.create_task(run.wait(PATIENCE)))
        await asyncio.sleep(0)
        await run.get()
    await until(lambda: rig.relay.connections <= 20)
    await asyncio.gather(*(run.approve("the_review") for run in runs))
    assert {view.state for view in await asyncio.gather(*waits)} == {"completed"}


async def test_a_wait_that_is_cancelled_ends_on_the_server(rig):
    run, waiting = await (await rig.client()).submit(GATED), rig.hub.endings.waiting
    wait = asyncio.create_task(run.wait())
    await until(lambda: waiting)
    wait.cancel()
    await until(lambda: not waiting)


async def test_a_write_whose_reply_is_lost_takes_effect_once_with_the_same_reply(rig):
    client = await rig.client()
    await rig.worker(Stage().app)
    await finish(client, Workflow("w").step("a", "work", cache=True))

    async def despite_loss(method, call):
        lost = rig.lose_one_reply(method)
        reply = await call
        assert lost
        return reply

    run = await despite_loss("submit", client.submit(GATED))
    assert [each.id for each in (await client.list_runs(name="gated")).items] == [run.id]
    await despite_loss("decide", run.approve("the_review"))
    jobs = await despite_loss("enqueue", client.enqueue_many("unserved", [{}, {}]))
    assert {job.id for job in (await client.list_jobs(task="unserved")).items} == {job.id for job in jobs}
    assert await despite_loss("cancel_jobs", client.cancel_jobs()) == 2
    assert await despite_loss("clear_cache", client.clear_cache()) == 1


async def test_calls_and_waits_ride_out_a_restart(rig):
    client = await rig.client()
    run = await client.submit(GATED)
    waiting = asyncio.create_task(run.wait())
    rig.relay.loses = lambda request, reply: b'"submit"' in request
    submitting = asyncio.create_task(client.submit(GATED))
    await until(lambda: len(rig.hub.runs) == 2)
    await rig.stop()
    rig.relay.loses = lambda request, reply: False
    await rig.start()
    second = await submitting
    assert [each.id for each in (await client.list_runs()).items] == [second.id, run.id]
    await run.approve("the_review")
    assert (await waiting).state == "completed"


async def test_a_call_that_runs_out_of_time_says_whether_it_may_have_been_stored(rig):
    client, direct = (
        await rig.client(retry_for=0.05),
        await rig.enter(Client(rig.server.url, KEY, retry_for=0)),
    )
    rig.relay.loses = lambda request, reply: True
    with pytest.raises(OutcomeUnknown, match="may or may not"):
        await client.enqueue("work")
    (job,) = (await direct.list_jobs()).items
    await rig.stop()
    with pytest.raises(TimeoutError, match="cannot reach"):
        await direct.job(job.id).wait(0.1)
    for call in (client.stats, partial(direct.enqueue, "work")):
        with pytest.raises(Unavailable) as failure:
            await call()
        assert type(failure.value) is Unavailable


async def test_closing_ends_the_calls_under_way(rig):
    client = await rig.client()
    wait = asyncio.create_task((await client.submit(GATED)).wait())
    await until(lambda: rig.hub.endings.waiting)
    await client.close()
    for call in (wait, client.stats()):
        with pytest.raises(Unavailable, match="closed"):
            await call


async def test_keys_keep_to_their_tenant_and_a_read_only_one_to_reads(rig):
    run = await (await rig.client()).submit(GATED)
    reader, stranger = await rig.client(READER), await rig.client(STRANGER)
    assert (await reader.run(run.id).get()).state == "running"
    for call in (reader.run(run.id).cancel(), reader.submit(GATED), reader.clear_cache()):
        with pytest.raises(AccessDenied, match="read-only"):
            await call
    for call in (stranger.run(run.id).get(), stranger.run(run.id).cancel()):
        with pytest.raises(NotFound):
            await call
    assert (await stranger.list_runs()).items == []


async def test_the_servers_limits_hold_and_a_call_past_them_fails_alone(unstarted):
    rig = await unstarted.start(limits=Limits(request_bytes=9000, value_bytes=20_000))
    client, wide = await rig.client(), Workflow("wide")
    for number in range(500):
        wide.step(f"step{number}", "work")
    calls = (client.submit(wide), client.enqueue("work"), client.enqueue("work", {"x": "y" * 10_000}))
    first, fine, last = await asyncio.gather(*calls, return_exceptions=True)
    assert all(type(error) is InvalidInput and "request_bytes" in str(error) for error in (first, last))
    assert (client.limits.value_bytes, (await fine.get()).state) == (20_000, "pending")


async def test_a_wrong_url_token_or_server_is_named(rig):
    async def shop(_):
        return web.Response(text="<h1>Shop</h1>")

    other = web.Application()
    other.router.add_get("/{rest:.*}", shop)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        for url, token, error, cause in [
            ("localhost:8000", KEY, InvalidInput, "must look like http://"),
            ("http://me:secret@localhost", KEY, InvalidInput, "no user, password"),
            (rig.server.url, " ", InvalidInput, "the token must be"),
            (rig.server.url, "secret", AccessDenied, "does not know this token"),
            (rig.server.url, WORKER, AccessDenied, "not the worker token"),
            (rig.server.url + "/typo", KEY, InvalidInput, "check the URL's path"),
            (rig.server.url.replace("http", "https"), KEY, InvalidInput, "cannot speak TLS"),
            (await listening(rig, other), KEY, InvalidInput, "not a Callboard server.*Shop"),
            (f"http://127.0.0.1:{silent.getsockname()[1]}", KEY, Unavailable, "cannot reach.*refused"),
        ]:
            with pytest.raises(error, match=cause) as failure:
                await Client(url, token).start()
            assert "secret" not in str(failure.value)


async def test_the_url_may_have_a_prefix_and_stray_endings(unstarted):
    app = web.Application()
    mount(app, Engine(":memory:"), Credentials(KEY), prefix="/jobs")
    url = await listening(unstarted, app)
    for ending in ("/jobs", "/jobs/\n", "/jobs/api/v1"):
        async with Client(url + ending, KEY + "\n") as client:
            assert (await (await client.enqueue("work")).get()).state == "pending"


@pytest.mark.skipif(shutil.which("openssl") is None, reason="needs the openssl command")
async def test_a_certificate_is_verified(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ("-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key)
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    async with server_on(":memory:", tls=tls_context(certificate, key)) as server:
        with pytest.raises(InvalidInput, match="not trusted: self"):
            await Client(server.url, KEY).start()
        for verify in (certificate, False):
            async with Client(server.url, KEY, verify=verify) as client:
                assert (await client.stats()).jobs == {}


async def test_the_blocking_client_has_the_same_calls(rig):
    def work():
        with blocking.Client(rig.server.url, KEY) as client:
            run = client.submit(GATED)
            run.approve("the_review")
            return run.wait(PATIENCE).state

    assert await anyio.to_thread.run_sync(work) == "completed"


async def test_a_peer_calls_for_any_tenant_and_can_move_to_the_leader_in_mid_call(rig, tmp_path_factory):
    leader = rig.engine.host
    app = create_app(lambda: leader, Credentials(worker_token="secret"), routes=PEER_ROUTES)
    path = await listening(rig, app, str(tmp_path_factory.mktemp("s") / "s"))
    async with aclosing(
        Connection(Endpoint("http://localhost", "secret", "peer", connector=lambda: UnixConnector(path)))
    ) as connection:
        current = RemoteHost(connection)
        host = RepeatingHost(lambda: current)
        (id,) = await host.service("another").enqueue([NewJob("work")])
        waiting = asyncio.create_task(host.service("another").wait_job(id, None))
        await until(lambda: leader.hub.endings.waiting)
        current = leader
    await host.service("another").cancel_job(id)
    assert ((await waiting).state, (await waiting).tenant) == ("cancelled", "another")
