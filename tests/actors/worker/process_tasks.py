"""Handlers that child processes import."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from datetime import date

from callboard.actors.worker.context import Context
from callboard.app import App
from callboard.workflow.errors import Conflict, NonRetryable

app = App()
in_process = app.task(executor="process")


@in_process
def pid():
    return os.getpid()


@in_process
def talk(day: date, ctx: Context):
    print("to stdout")
    print("to stderr", file=sys.stderr)
    ctx.progress("half")
    return [day.year, ctx.context["other"], sorted(ctx.context), ctx.enqueue_blocking("mail", priority=2)]


@in_process
async def conflict(ctx: Context):
    try:
        await ctx.enqueue("mail")
    except Conflict as error:
        return error.reason


@in_process
def debounce(ctx: Context):
    return [ctx.enqueue_blocking("reindex", {"version": n}, key="shop:7", debounce=3600) for n in (1, 2)]


@in_process
def echo(text: str):
    return text


@in_process
def decline():
    raise NonRetryable("declined")


@in_process
def die(ctx: Context, by_signal: bool):
    ctx.progress("dying")
    if by_signal:
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(7)


@in_process
def hang(ctx: Context):
    helper = subprocess.Popen(["sleep", "100"])
    ctx.progress([os.getpid(), helper.pid])
    time.sleep(100)


async def ended(*pids):
    """Waits until none of the processes runs. One that nobody has reaped yet counts as ended."""
    async with asyncio.timeout(20):
        for each in pids:
            while _runs(each):
                await asyncio.sleep(0.01)
    return True


def _runs(pid):
    if sys.platform == "linux":
        try:
            with open(f"/proc/{pid}/stat") as stat:
                return stat.read().rpartition(") ")[2][0] != "Z"
        except (FileNotFoundError, ProcessLookupError):
            return False
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout.strip()
    return state[:1] not in (b"", b"Z")
