"""Handlers for a real server. Most of them misbehave."""

import asyncio
import os
import sys
import threading
import time
from contextlib import suppress

from callboard import App

app = App()


@app.task
async def measure(text: str = ""):
    return len(text)


@app.task
async def held(until: str):
    """Ends once that file exists, and then removes it."""
    while not os.path.exists(until):
        await asyncio.sleep(0.005)
    os.remove(until)
    return "released"


@app.task
async def exits_on_the_loop():
    sys.exit(3)


@app.task
def exits_in_a_thread():
    sys.exit(3)


@app.task
async def kills_the_process(once: str):
    if not os.path.exists(once):
        open(once, "x").close()
        os._exit(3)


@app.task
async def blocks_the_loop():
    time.sleep(0.5)


@app.task
def hangs():
    threading.Event().wait()


@app.task
async def ignores_cancellation():
    while True:
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
