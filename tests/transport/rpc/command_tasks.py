"""The app of the workers that run as real processes."""

import asyncio
import os
from pathlib import Path

from callboard import App, Context

app = App()


@app.task
async def held(until: str, ctx: Context):
    """Notes each call, and ends once the file `until` exists."""
    with open("calls", "a") as calls:
        print(ctx.job_id, os.getpid(), file=calls)
    while not Path(until).exists():
        await asyncio.sleep(0.01)
    return os.getpid()


@app.task
async def count(before: int = 0, first: int = 0):
    return before + first + 1
