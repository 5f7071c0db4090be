"""One tenant's large requests, commands and reads, which others should not notice."""

import asyncio
import io
import resource
import time

import orjson
from callboard import Engine, Workflow

from ..features.workloads import expect
from . import ledger, tasks
from .rig import SLOTS, Rig, each, percentile


async def large_requests(rig: Rig) -> None:
    await rig.start()
    http, steps = await rig.http(), rig.size(100_000)

    async def post(path: str, body: bytes, status: int) -> dict:
        async with http.post(f"/api/v1/{path}", data=io.BytesIO(body)) as reply:
            answer = await reply.json()
            expect(reply.status, status, f"the status that came with {answer}")
            return answer

    objects = b'{"a":1},' * rig.size(3_750_000)
    body = b'{"task_name":"x","payload":{"v":[' + objects + b'{"a":1,"a":2}]}}'
    async with rig.probed(f"{len(body) / 1e6:.0f} MB that end in a repeated key", turn_target=True):
        await post("jobs", body, 400)
    rig.figure("The leader's peak, MB", rig.leader.peak_mb())

    chain = [
        {"name": f"s{n}", "task_name": tasks.UNSERVED, "depends_on": [f"s{n - 1}"] if n else []}
        for n in range(steps)
    ]
    body = orjson.dumps({"name": "long", "steps": chain})
    async with rig.probed(f"A submit of {steps:,} steps", turn_target=True):
        run_id = (await post("workflows", body, 201))["workflow_id"]
    expect(len((await rig.client.run(run_id).get()).steps), steps, "the run's steps")


async def many_queues(rig: Rig) -> None:
    await rig.start()
    client, queues, jobs = rig.client, rig.size(10_000), rig.size(50_000, least=10_000)

    async def cpu_for_a_job(count: int, lap: int) -> float:
        """Every slot is kept busy until all the jobs are stored."""
        release, first = f"release-{lap}", lap * jobs
        await client.enqueue_many(
            tasks.occupy, [{"number": lap * SLOTS + n, "until": release} for n in range(SLOTS)]
        )
        await ledger.reach("occupy", (lap + 1) * SLOTS)

        async def fill(queue: int) -> None:
            payloads = [{"number": first + n} for n in range(queue, jobs, count)]
            await client.enqueue_many(tasks.instant, payloads, queue=f"q{queue}")

        await each(fill, range(count))
        async with rig.probed(f"{jobs:,} jobs on {count:,} queues"):
            before = rig.leader.cpu_seconds()
            ledger.note(release, 0)
            await ledger.reach("instant", first + jobs)
            return (rig.leader.cpu_seconds() - before) / jobs * 1e6

    async def one_job_ms() -> float:
        laps = []
        for _ in range(500):
            start = time.monotonic_ns()
            view = await (await client.enqueue(tasks.probe, {"sent": start})).wait()
            laps.append((time.monotonic_ns() - start) / 1e6)
            expect(view.state, "completed", "the job")
        return percentile(laps, 50)

    alone = await one_job_ms()
    one, many = await cpu_for_a_job(1, 0), await cpu_for_a_job(queues, 1)
    rig.figure("CPU for a job on one queue, µs", one)
    rig.figure(f"On {queues:,} queues, times that", many / one, most=2)
    await each(lambda queue: client.enqueue(tasks.UNSERVED, queue=f"q{queue}"), range(queues))
    rig.figure("One job from enqueue to result, p50 ms", alone)
    rig.figure("With an unserved job in each queue, times that", await one_job_ms() / alone, most=2)


async def children(rig: Rig) -> None:
    await rig.start()
    client, count = rig.client, rig.size(100_000)
    workflow = Workflow("parent").fan_out("each", Workflow("child").gate("review"), items_from="numbers")

    async def until_runs(state: str, total: int) -> None:
        while (await client.stats()).runs.get(state, 0) != total:
            await asyncio.sleep(0.25)

    async with rig.probed(f"Starting {count:,} child runs"):
        run = await client.submit(workflow, {"numbers": list(range(count))})
        while (await client.list_gates(limit=1, include_total=True)).total < count:
            await asyncio.sleep(0.25)
    async with rig.probed("Pausing and resuming them", turn_target=True):
        await run.pause()
        await until_runs("paused", count + 1)
        await run.resume()
        await until_runs("paused", 0)
    async with rig.probed("Cancelling them", turn_target=True):
        await run.cancel()
        await until_runs("cancelled", count + 1)
    expect((await client.list_gates()).items, [], "the gates that still wait")


async def stats(rig: Rig) -> None:
    count, wave = rig.size(3_000_000), 5000
    # Embedded and with many slots, only so that the store fills sooner.
    async with Engine(rig.store, tasks.app, concurrency=2000) as engine:
        for first in range(0, count, wave):
            await engine.enqueue_many(tasks.instant, [{"number": n} for n in range(first, count)[:wave]])
            await ledger.reach("instant", first)
        await ledger.reach("instant", count)
    await rig.start()
    client, laps, keyed = rig.client, [], []

    async def read() -> None:
        while time.monotonic() < end:
            start = time.monotonic()
            expect((await client.stats()).jobs["completed"], count, "the completed jobs")
            laps.append((time.monotonic() - start) * 1000)
            await asyncio.sleep(0.01)

    async def write() -> None:
        while (start := time.monotonic()) < end:
            await client.enqueue(tasks.UNSERVED, idempotency_key=str(start))
            keyed.append((time.monotonic() - start) * 1000)
            await asyncio.sleep(0.01)

    async with rig.probed(f"Eight callers of stats(), with {count:,} finished jobs"):
        end = time.monotonic() + 3
        await asyncio.gather(write(), *(read() for _ in range(8)))
    rig.figure("stats(), p50 ms", percentile(laps, 50))
    rig.figure("A keyed enqueue meanwhile, p99 ms", percentile(keyed, 99), most=100)


async def streams(rig: Rig) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    await rig.start()
    http, count, steps = await rig.http(), rig.size(2000), 50
    workflow = Workflow("watched").gate("s0")
    for step in range(1, steps + 1):
        workflow.step(f"s{step}", tasks.work, after=f"s{step - 1}", payload={"step": step, "seconds": 0})

    async def watched_by(readers: int) -> float:
        run = await rig.client.submit(workflow, {"number": readers})
        path = f"/api/v1/workflows/{run.id}/events?view=full"
        replies = await each(lambda _: http.get(path, raise_for_status=True), range(readers), at_once=50)
        bodies = asyncio.gather(*(reply.read() for reply in replies))
        await run.approve("s0")
        done = await run.wait()
        events = len(await run.history())
        expect({body.count(b"event: history") for body in await bodies} - {events}, set(), "short streams")
        return (done.ended_at - done.steps["s0"].ended_at).total_seconds()

    rig.figure(f"A run of {steps} steps, s", await watched_by(0))
    async with rig.probed(f"{count:,} event streams on one run"):
        rig.figure("The same run under those streams, s", await watched_by(count))
