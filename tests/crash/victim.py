"""The process that gets killed: `python victim.py STORE NOTES [OPTIONS]`.

It opens an engine, starts what it is told to, and runs until SIGTERM. Whatever it or a handler does is
appended to NOTES, one JSON list a line, in a single write that a kill cannot cut short.
"""

import asyncio
import json
import logging
import os
import random
import signal
import sys

from callboard import App, Context, Engine, NonRetryable, Workflow

app = App()
options = {}
notes = None
finished = set()
stopping = asyncio.Event()


def note(*values):
    os.write(notes, json.dumps(values).encode() + b"\n")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


async def act(ctx, name):
    note("began", name, ctx.job_id, ctx.run_id, ctx.attempt)
    if name in options.get("hang", ()):
        await asyncio.Event().wait()
    if name in options.get("die", ()):
        die()
    if name in options.get("until_closing", ()):
        await stopping.wait()
        await asyncio.sleep(0.02)
    await asyncio.sleep(random.random() * options.get("dawdle", 0))
    finished.add(name)


@app.task(max_retries=0)
async def work(*, ctx: Context):
    name = ctx.payload.get("name", ctx.step)
    await act(ctx, name)
    if name == "doomed":
        raise NonRetryable("doomed")
    return name


@app.task(max_retries=0)
async def square(n: int, ctx: Context):
    await act(ctx, f"item {n}")
    return n * n


@app.task(max_retries=0)
async def add(numbers: list[int], ctx: Context):
    await act(ctx, ctx.step)
    return sum(numbers)


@app.task(max_retries=0)
async def undo(result, ctx: Context):
    await act(ctx, f"undo {result}")


@app.task(max_retries=0)
async def stamp(ctx: Context):
    """No two calls give the same, so a step that is run again shows in what follows it."""
    await act(ctx, ctx.step)
    inputs = {name: ctx.context[name]["stamp"] for name in ctx.payload["after"]}
    note("saw", ctx.run_id, inputs)
    return {"stamp": os.urandom(8).hex(), "order": ctx.context["order"]}


@app.task(limits=[app.limit("hourly", rate=(3, 3600))])
async def metered(ctx: Context):
    await act(ctx, "metered")


ORDER_STEPS = {
    "validate": [],
    "charge": ["validate"],
    "fraud": ["validate"],
    "ship": ["charge", "fraud"],
    "confirm": ["ship"],
}
ORDER = Workflow("order")
for step, after in ORDER_STEPS.items():
    ORDER.step(step, stamp, after=after, payload={"after": after})


async def keep_ordering(engine, order):
    """Each order goes under a key, as from a caller who repeats a submit that got no answer."""
    while True:
        run = await engine.submit(ORDER, {"order": order}, idempotency_key=str(order))
        note("acknowledged", order, run.id)
        await run.wait()
        note("finished", order)
        order += options["callers"]


def die_at_commit(store, instant, name):
    """Just before or just after the commit that records that handler's result."""
    real = store.commit

    async def commit(batch):
        fatal = name in finished
        if fatal and instant == "before":
            die()
        await real(batch)
        if fatal:
            die()

    store.commit = commit


async def main(store):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    asyncio.get_running_loop().add_reader(sys.stdin, die)  # So that it cannot outlive the test.
    note("opening")
    async with Engine(store, app, **options.get("engine", {})) as engine:
        journal = engine.host.hub.journal
        journal.checkpoint_rows = options.get("checkpoint_rows", journal.checkpoint_rows)
        if "die_at_commit" in options:
            die_at_commit(journal.store, *options["die_at_commit"])
        callers = [asyncio.create_task(keep_ordering(engine, first)) for first in options.get("orders", ())]
        await stopping.wait()
        for caller in callers:
            caller.cancel()


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    notes = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    options.update(json.loads(sys.argv[3]))
    asyncio.run(main(sys.argv[1]))
