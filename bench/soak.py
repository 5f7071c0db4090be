"""Mixed work at a steady rate, with retention on: python -m bench.soak [--minutes 10]

It prints memory and the store's size as it goes, and fails unless both level off and every run ends as it
should. With --keep-everything there is no retention, so the size must fail. It reads /proc, so needs Linux.
"""

import argparse
import asyncio
import logging
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from callboard import App, Context, Engine, NonRetryable, Retry, Workflow

SAMPLES = 60
MOST_GROWTH = 0.03
"""From the middle third of the samples to the last. Steady growth from nothing would be 67%."""
PATIENCE = 60

app = App()


@app.task
async def work(number: int) -> dict[str, object]:
    return {"number": number, "padding": "x" * 200}


@app.task
def blocking(number: int) -> int:
    return number


@app.task
async def flaky(ctx: Context) -> None:
    if ctx.attempt == 1:
        raise Retry(after=0.05)


@app.task
async def broken() -> None:
    raise NonRetryable("out of stock")


@app.task
async def double(item: int) -> int:
    return 2 * item


@app.task
async def total(results: list[int]) -> int:
    return sum(results)


@app.task
async def undo(result: object) -> None:
    pass


DIAMOND = (
    Workflow("diamond")
    .step("first", work)
    .step("left", blocking, after="first")
    .step("right", flaky, after="first")
    .step("join", work, after=["left", "right"])
)
FAN = Workflow("fan").fan_out("each", double, items_from="items").fan_in("total", total, after="each")
SAGA = Workflow("saga").step("reserve", work, compensate=undo).step("charge", broken, after="reserve")
GATED = Workflow("gated").sleep("rest", 0.5).gate("review", after="rest").step("ship", work, after="review")
PARENT = (
    Workflow("parent")
    .step("cached", work, cache=True)
    .sub_workflow("child", DIAMOND, after="cached", payload={"number": 0})
)


async def one_of_each(engine: Engine, number: int) -> list[str]:
    """Gives what did not end as it should."""
    context = {"number": number, "items": list(range(10))}
    fresh = Workflow(f"new-{number}").sleep("long", 3600)
    endings = {DIAMOND: "completed", FAN: "completed", SAGA: "compensated", GATED: "completed"}
    endings |= {PARENT: "completed", fresh: "cancelled"}
    runs = {
        flow: await engine.submit(flow, context, idempotency_key=f"{flow.name}-{number}") for flow in endings
    }
    await runs[GATED].approve("review")
    await runs[fresh].cancel()
    job = await engine.enqueue(work, {"number": number}, delay=0.1, idempotency_key=f"job-{number}")
    if number % 50 == 0:
        await engine.list_runs()
        await runs[SAGA].history()
    views = {flow: await run.wait(PATIENCE) for flow, run in runs.items()}
    wrong = [f"{flow.name} was {view.state}" for flow, view in views.items() if view.state != endings[flow]]
    if views[FAN].context["total"] != 90:
        wrong.append("a fan-in had the wrong total")
    if (await job.wait(PATIENCE)).state != "completed":
        wrong.append("a job did not complete")
    return wrong


class Sample(NamedTuple):
    memory_mib: float
    store_mib: float


def sample(folder: Path) -> Sample:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return Sample(resident / 2**20, sum(file.stat().st_size for file in folder.glob("soak.db*")) / 2**20)


def levels_off(what: str, values: list[float]) -> bool:
    third = len(values) // 3
    middle, last = mean(values[third:-third]), mean(values[-third:])
    level = last <= middle * (1 + MOST_GROWTH)
    verdict = "levels off" if level else "GROWS"
    print(f"{what} {verdict}: {middle:.1f} MiB in the middle third, {last:.1f} in the last")
    return level


async def soak(folder: Path, seconds: float, rate: float, retention: float | None) -> bool:
    samples: list[Sample] = []
    wrong: Counter[str] = Counter()
    rounds = 0

    async def one_round(number: int) -> None:
        nonlocal rounds
        wrong.update(await one_of_each(engine, number))
        rounds += 1

    async with Engine(folder / "soak.db", app, retention=retention) as engine, asyncio.TaskGroup() as group:
        await engine.create_schedule("tick", "* * * * * *", work, payload={"number": 0})
        began, cpu = time.monotonic(), time.process_time()
        print("seconds   rounds  memory MiB  store MiB")
        due, rounds_per_sample = began, max(round(seconds * rate / SAMPLES), 1)
        for number in range(1, SAMPLES * rounds_per_sample + 1):
            # Time that a busy machine loses is not made up in a burst.
            due = max(due + 1 / rate, time.monotonic() - 1)
            await asyncio.sleep(due - time.monotonic())
            group.create_task(one_round(number))
            if number % rounds_per_sample == 0:
                samples.append(now := sample(folder))
                elapsed = time.monotonic() - began
                print(f"{elapsed:7.0f} {rounds:8,} {now.memory_mib:11.1f} {now.store_mib:10.1f}", flush=True)
    share = (time.process_time() - cpu) / (time.monotonic() - began)
    print(f"{rounds:,} rounds of six runs and a job, on {share:.0%} of one core")
    for what, count in wrong.items():
        print(f"WRONG, {count:,} times: {what}")
    memory = levels_off("Memory", [each.memory_mib for each in samples])
    store = levels_off("The store", [each.store_mib for each in samples])
    return memory and store and not wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--rate", type=float, default=25, help="rounds a second; each has six runs and a job")
    parser.add_argument("--keep-everything", action="store_true")
    options = parser.parse_args()
    for name in ("callboard.worker", "callboard.runs"):  # The failures are planned.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    seconds = 60 * options.minutes
    retention = None if options.keep_everything else seconds / 20
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not asyncio.run(soak(Path(folder), seconds, options.rate, retention)))


if __name__ == "__main__":
    main()
