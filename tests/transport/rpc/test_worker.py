import asyncio
import threading
import time
from contextlib import aclosing

import pytest
from callboard import AccessDenied, App, Context, Limits, RemoteWorker, Unavailable
from callboard.actors.contract.requests import WorkerProfile
from callboard.actors.service.parcels import PARCELS_BYTES
from callboard.transport.rpc.connection import Connection
from callboard.transport.rpc.endpoint import Endpoint
from callboard.transport.rpc.proxy import RemoteHost
from callboard.workflow.values import tags

from tests.behaviour.stage import PATIENCE, Stage, finish_job, happened
from tests.transport.rpc.rig import KEY, STRANGER, WORKER, endings, server_on, until


@pytest.fixture
def stage():
    return Stage()


@pytest.fixture
async def work(rig):
    async with aclosing(Connection(Endpoint(rig.server.url, WORKER, "worker"))) as connection:
        yield RemoteHost(connection).work


async def test_a_claim_whose_client_has_gone_takes_no_job(rig, work):
    claimants = rig.hub.workers.claimants
    claim = asyncio.create_task(work.claim(WorkerProfile("gone"), 10, 30, 30))
    await until(lambda: claimants)
    claim.cancel()
    await until(lambda: not claimants)
    view = await (await rig.engine.enqueue("work")).get()
    assert (view.state, view.delivery_count) == ("pending", 0)


async def test_one_answer_is_bounded_in_bytes_and_the_rest_stay_queued(rig, work, monkeypatch):
    monkeypatch.setattr(tags, "LARGE_BYTES", PARCELS_BYTES)
    await rig.engine.enqueue_many("work", [{"x": "y" * (PARCELS_BYTES // 4)}] * 6)
    assert len(await work.claim(WorkerProfile("w"), 10, 30, 0)) == 4
    assert [each.token for each in await work.claim("w", 10, 30, 0)] == [1, 1]


async def test_reports_ride_on_claims_in_batches_within_the_concurrency(rig):
    app, running, peaks = App(), set(), []

    @app.task
    async def brief(ctx: Context):
        running.add(ctx.job_id)
        peaks.append(len(running))
        await asyncio.sleep(0)
        running.remove(ctx.job_id)

    jobs = await rig.engine.enqueue_many(brief, [{}] * 1000)
    rig.relay.records = True
    await rig.worker(app, concurrency=50)
    assert {(await job.wait(PATIENCE)).state for job in jobs} == {"completed"}
    assert (len(peaks), max(peaks)) == (1000, 50)
    assert rig.relay.sent.count(b"POST ") < 100


async def test_a_lost_delivery_comes_back_at_once_and_a_lost_acknowledgement_repeats_nothing(rig, stage):
    await rig.worker(stage.app, lease=3600, concurrency=1)
    lost = rig.lose_one_reply("collect", holding=b"first")
    assert endings(await finish_job(rig.engine, "work", {"name": "first"})) == ["released", "completed"]

    def loses_request(request, reply):
        return b"second done" in request and len(lost) == 1 and not lost.append(reply)

    rig.relay.loses = loses_request
    second, third = await rig.engine.enqueue_many("work", [{"name": "second"}, {"name": "third"}])
    assert (await third.wait(PATIENCE)).state == "completed"
    assert (endings(await second.get()), len(lost)) == (["completed"], 2)
    assert stage.calls == ["first", "second", "third"]


async def test_running_work_is_neither_lost_nor_repeated_by_a_restart(rig, stage):
    stage.hold("ends meanwhile", "runs on")
    await rig.worker(stage.app)
    jobs = await rig.engine.enqueue_many("work", [{"name": "ends meanwhile"}, {"name": "runs on"}])
    await stage.reached("ends meanwhile", "runs on")
    await rig.stop()
    stage.release("ends meanwhile")
    await rig.start()
    assert (await finish_job(rig.engine, "work", {"name": "new"})).state == "completed"
    stage.release("runs on")
    assert [endings(await rig.engine.job(job.id).wait(PATIENCE)) for job in jobs] == [["completed"]] * 2
    assert len(stage.calls) == 3


async def test_a_cancel_arrives_without_waiting_for_a_heartbeat(rig, stage):
    stage.hold("busy")
    await rig.worker(stage.app, lease=3600, concurrency=1)
    await finish_job(rig.engine, "work", {"name": "first"})
    job = await rig.engine.enqueue("work", {"name": "busy"})
    await stage.reached("busy")
    rig.relay.loses = lambda request, reply: b'"heartbeat"' in request
    await job.cancel()
    await stage.interrupted("busy")


async def test_progress_and_enqueues_reach_the_jobs_own_tenant_once(rig):
    app, go_on = App(), asyncio.Event()

    @app.task(retry_delay=0)
    async def parent(ctx: Context):
        if ctx.attempt == 2:
            return ctx.last_progress
        ctx.progress("begun")
        await go_on.wait()
        ctx.progress(await ctx.enqueue("child"))
        raise ValueError

    client, lost = await rig.client(STRANGER), rig.lose_one_reply("enqueue_for")
    await rig.worker(app, lease=3600)
    job = await client.enqueue(parent)

    async def has_begun():
        return (await job.get()).progress == "begun"

    await until(has_begun)
    go_on.set()
    result = (await job.wait(PATIENCE)).result
    assert ([each.id for each in (await client.list_jobs(task="child")).items], len(lost)) == ([result], 1)


async def test_closing_finishes_short_jobs_and_hands_back_the_rest_at_no_cost(rig, stage):
    stage.hold("short", "long")
    worker = await rig.worker(stage.app, drain_timeout=3600)
    short, long = await rig.engine.enqueue_many("work", [{"name": "short"}, {"name": "long"}])
    await stage.reached("short", "long")
    closing = asyncio.create_task(worker.close())
    await until(lambda: not rig.hub.workers.claimants)
    late = await rig.engine.enqueue("work", {"name": "late"})
    stage.release("short")
    assert (await short.wait(PATIENCE)).state == "completed"
    await worker.close(0)
    await closing
    view = await long.get()
    assert (view.state, view.retry_count, endings(view)) == ("pending", 0, ["released"])
    assert ((await late.get()).state, "late" in stage.calls) == ("pending", False)
    assert await rig.engine.list_workers() == []


async def test_a_worker_that_cannot_report_before_it_leaves_says_so(rig, stage, monkeypatch):
    monkeypatch.setattr("callboard.remote_worker._GOODBYE_SECONDS", 0.05)
    stage.hold("busy")
    worker = RemoteWorker(rig.server.url, WORKER, stage.app)
    await worker.start()
    await rig.engine.enqueue("work", {"name": "busy"})
    await stage.reached("busy")
    await rig.stop()
    await worker.close(0)
    with pytest.raises(Unavailable, match="1 job"):
        await worker.wait_closed()


async def test_an_outcome_too_large_for_the_server_fails_only_its_own_job(unstarted):
    rig, app = await unstarted.start(limits=Limits(request_bytes=10_000)), App()

    @app.task
    async def give(size: int):
        return "x" * size

    jobs = await rig.engine.enqueue_many(give, [{"size": size} for size in (7_500, 15_000, 7_500, 30_000)])
    await rig.worker(app)
    views = [await job.wait(PATIENCE) for job in jobs]
    assert [endings(view) for view in views] == [["completed"], ["refused"], ["completed"], ["completed"]]
    assert "request_bytes" in views[1].error


async def test_a_tenants_key_does_not_make_a_worker(rig, stage):
    with pytest.raises(AccessDenied, match="needs the worker token"):
        await RemoteWorker(rig.server.url, KEY, stage.app).start()


async def test_a_handler_that_blocks_the_loop_times_out_and_its_neighbour_keeps_its_lease(tmp_path):
    app, unblocked, lease = App(), threading.Event(), 1
    started, main = asyncio.Event(), asyncio.get_running_loop()

    @app.task
    async def neighbour():
        main.call_soon_threadsafe(started.set)
        await asyncio.to_thread(unblocked.wait, PATIENCE)

    @app.task(timeout=0.1, max_retries=0)
    async def blocker():
        unblocked.wait(PATIENCE)

    async def work(url):
        async with RemoteWorker(url, WORKER, app, lease=lease):
            await asyncio.to_thread(finished.wait, PATIENCE)

    finished = threading.Event()
    async with server_on(tmp_path / "store.db") as server:
        engine, working = (
            server._engine,
            asyncio.create_task(asyncio.to_thread(asyncio.run, work(server.url))),
        )
        try:
            healthy = await engine.enqueue(neighbour)
            await happened(started)
            began, stuck = time.monotonic(), await finish_job(engine, blocker)
            assert (endings(stuck), "blocking the event loop" in stuck.error) == (["timed_out"], True)
            later = await engine.enqueue(neighbour)
            with pytest.raises(TimeoutError):
                await healthy.wait(max(began + 1.5 * lease - time.monotonic(), 0))
            assert (await later.get()).delivery_count == 0
            unblocked.set()
            assert [endings(await job.wait(PATIENCE)) for job in (healthy, later)] == [["completed"]] * 2
        finally:
            unblocked.set()
            finished.set()
            await working
