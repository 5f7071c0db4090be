"""One of a store's processes: `python node.py STORE NOTES NAME OPTIONS`. It runs until SIGTERM.

Whatever it does is appended to NOTES, one JSON list a line, in a single write that a kill cannot cut short.
"""

import asyncio
import itertools
import json
import os
import signal
import sys
import time

from callboard import App, Context, Engine, Peers, Workflow

app = App()
STEPS = {"validate": [], "charge": ["validate"], "fraud": ["validate"], "ship": ["charge", "fraud"]}
AT_ONCE = 2


def note(kind, *values):
    os.write(notes, json.dumps([kind, name, time.monotonic(), *values]).encode() + b"\n")


@app.task(max_retries=0)
async def stamp(ctx: Context):
    """No two calls give the same, so a second outcome would show in the steps that follow."""
    await asyncio.sleep(0.01)
    return {"stamp": os.urandom(8).hex(), "saw": [ctx.context[step]["stamp"] for step in STEPS[ctx.step]]}


@app.task(max_retries=0, limits=[app.limit("scarce", concurrent=AT_ONCE)])
async def scarce():
    await asyncio.sleep(0.03)


@app.task(max_retries=0)
async def hold(ctx: Context):
    note("holding", ctx.job_id)
    while not os.path.exists(f"{sys.argv[2]}.release"):
        await asyncio.sleep(0.02)
    return name


@app.task
async def tick():
    pass


ORDER = Workflow("order").step("scarce", scarce)
for step, after in STEPS.items():
    ORDER.step(step, stamp, after=after)


async def keep_ordering(engine, numbers, stopping):
    """With no idempotency key, and no care for errors: the engine alone must see each call through."""
    while not stopping.is_set():
        run = await engine.submit(ORDER, {"order": f"{name} {next(numbers)}"})
        note("acknowledged", run.id)
        note("finished", (await run.wait()).state)


async def watch_role(engine, stopping):
    role = None
    while not stopping.is_set():
        if engine.role != role:
            note("role", role := engine.role)
        await asyncio.sleep(0.005)


async def main(store, callers=0, ticks=False, peers=None, **options):
    stopping, numbers = asyncio.Event(), itertools.count()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    if ticks:
        app.schedule("tick", "* * * * * *", tick)
    options = {"queues": ["default", name], "peers": Peers(**peers or {}), **options}
    async with Engine(store, app, **options) as engine, asyncio.TaskGroup() as tasks:
        tasks.create_task(watch_role(engine, stopping))
        for _ in range(callers):
            tasks.create_task(keep_ordering(engine, numbers, stopping))


if __name__ == "__main__":
    notes, name = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND | os.O_CREAT), sys.argv[3]
    asyncio.run(main(sys.argv[1], **json.loads(sys.argv[4])))
