"""Large payloads and results."""

import asyncio
import signal
import zlib

from callboard import Engine, Workflow

from ..entrants import embedded
from ..features.faces import Awaited
from ..features.workloads import Lap, expect, large_results, order
from . import ledger, tasks
from .rig import MOST_MB, Rig, each

STORED_ONCE = 1.2
LEAST_LARGE_SHARE = 0.15
"""Five times the 0.03 that such results reach when each is copied into its job and its run."""


async def _until_completed(rig: Rig, runs: int) -> None:
    """Unlike `wait()`, this loads no values."""
    while len(ended := [run for run in (await rig.client.list_runs()).items if run.done]) < runs:
        await asyncio.sleep(0.1)
    expect([(run.state, run.error) for run in ended], [("completed", None)] * runs, "the runs' endings")


async def large_value(rig: Rig) -> None:
    await rig.start("--queues", "default,probes")
    await rig.remote_worker(tasks.REMOTE_QUEUE)
    size, empty = rig.size(200_000_000), await rig.stored_bytes()
    workflow = Workflow("large").step("made", tasks.make_bytes)
    workflow.step("passed", tasks.pass_remotely, after="made").step(
        "last", tasks.pass_locally, after="passed"
    )
    async with rig.probed(f"{size / 1e6:.0f} MB through three steps, and read back", turn_target=True):
        done = await (await rig.client.submit(workflow, {"number": 1, "size": size})).wait()
    expect((done.state, done.error), ("completed", None), "the run's ending")
    expect(done.context["last"] == tasks.noise(1, size), True, "whether the bytes came back whole")
    rig.figure("Stored, over the value's size", (await rig.stored_bytes() - empty) / size, most=STORED_ONCE)


async def large_fan(rig: Rig) -> None:
    await rig.start()
    count, size = rig.size(2000), 1_000_000
    workflow = Workflow("fan").fan_out(
        "parts", tasks.make_bytes, items_from="numbers", payload={"size": size}
    )
    workflow.fan_in("sums", tasks.checksums, after="parts")
    async with rig.probed(f"A fan-out of {count:,} results of 1 MB", room=False, turn_target=True):
        await rig.client.submit(workflow, {"numbers": list(range(count))})
        await _until_completed(rig, 1)
    sums = [entry.first for entry in sorted(ledger.entries("make_bytes"))]
    (joined,) = ledger.entries("checksums")
    expect(
        (joined.first, joined.second), (count, zlib.crc32(repr(sums).encode())), "what the fan-in was given"
    )
    rig.figure("Stored, over the results' size", await rig.stored_bytes() / (count * size))


async def large_chains(rig: Rig) -> None:
    await rig.start()
    client, chains, steps, size = rig.client, rig.size(25), 20, 4_000_000
    workflow, empty = Workflow("heavy"), await rig.stored_bytes()
    for step in range(steps):
        after = [f"s{step - 1}"] if step else []
        workflow.step(f"s{step}", tasks.make_text, after=after, payload={"step": step, "size": size})
    async with rig.probed(f"{chains} chains of {steps} results of 4 MB", room=False, turn_target=True):
        runs = await each(lambda number: client.submit(workflow, {"number": number}), range(chains))
        await _until_completed(rig, chains)
    async with rig.probed("Listing their jobs", turn_target=True):
        expect(len((await client.list_jobs(task=tasks.make_text, limit=steps)).items), steps, "the jobs")
    context = (await runs[0].get()).context
    whole = all(context[f"s{step}"] == tasks.text(step, size) for step in range(steps))
    expect(whole, True, "whether the first run's results came back whole")
    stored = await rig.stored_bytes() - empty
    rig.figure("Stored, over the results' size", stored / (chains * steps * size), most=STORED_ONCE)


async def large_jobs(rig: Rig) -> None:
    await rig.start()
    count, batch, pad = rig.size(28_000, least=100), 20, tasks.text(0, 100_000)

    async def fill(first: int) -> None:
        payloads = [{"number": n, "pad": f"{n}{pad}"} for n in range(first, count)[:batch]]
        await rig.client.enqueue_many(tasks.measure_pad, payloads)

    await rig.client.pause_queue("padded")
    async with rig.probed(f"Storing {count:,} jobs of 100 KB", room=False):
        await each(fill, range(0, count, batch), at_once=4)
    rig.figure("The first leader's peak, MB", rig.leader.peak_mb(), most=MOST_MB)
    await rig.replace_leader(signal.SIGKILL)
    client = rig.client
    expect((await client.stats()).jobs["pending"], count, "the waiting jobs")
    (oldest,) = (await client.list_jobs(queue="padded", oldest_first=True, limit=1)).items
    async with rig.probed("Running some of them", room=False):
        await client.resume_queue("padded")
        await ledger.reach("measure_pad", count // 20)
        await client.pause_queue("padded")
    view = await client.job(oldest.id).wait()
    expect(view.result, zlib.crc32(f"{view.payload['number']}{pad}".encode()), "the payload's checksum")
    rig.figure("The new leader's peak, MB", rig.leader.peak_mb(), most=MOST_MB)


async def large_rate(rig: Rig) -> None:
    """The features' own workloads, so that the share compares with their tables."""
    rates = []
    async with Engine(rig.store, embedded.app) as engine:
        for workload, size in ((order, 3000), (large_results, 200)):
            await workload(Lap(Awaited(engine), 2, seed=0))
            lap = Lap(Awaited(engine), rig.size(size, least=2), seed=0)
            rates.append(await workload(lap) / lap.seconds)
    rig.figure("Steps a second that each return 100 KB", rates[1])
    rig.figure(f"As a share of order's {rates[0]:,.0f}", rates[1] / rates[0], least=LEAST_LARGE_SHARE)
