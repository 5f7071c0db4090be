"""Handlers that fork, spawn and signal, each declared for every executor that can run it."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from callboard import App, Context

app = App()
FORK = multiprocessing.get_context("fork")


def everywhere(function):
    async def on_loop():
        return function()

    app.task(on_loop, name=f"{function.__name__}:async", max_retries=0)
    for executor in ("thread", "process"):
        app.task(function, name=f"{function.__name__}:{executor}", executor=executor, max_retries=0)
    return function


def nap(seconds):
    time.sleep(seconds)
    return seconds


@everywhere
def use_children():
    with FORK.Pool(2) as pool:
        fastest = next(pool.imap_unordered(nap, [0, 100]))
    with ProcessPoolExecutor(1, FORK) as executor:
        absolute = executor.submit(abs, -3).result()
    child = FORK.Process(target=nap, args=[100])
    child.start()
    child.terminate()
    child.join()
    command = subprocess.Popen(["sleep", "100"])
    command.terminate()
    return [fastest, absolute, child.exitcode, command.wait()]


@everywhere
def fork_by_hand():
    codes = []
    for ending in (lambda: None, lambda: sys.exit(4), lambda: 1 / 0):
        if not (pid := os.fork()):
            return ending()
        codes.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    return codes


@app.task(executor="process")
def wait_for_file(path: str, ctx: Context):
    ctx.progress([os.getpid(), os.getppid()])
    while not Path(path).exists():
        time.sleep(0.01)


@app.task(executor="process")
def meddle():
    before = [os.getcwd(), signal.alarm(100), signal.getsignal(signal.SIGTERM) == signal.SIG_DFL, os.getpid()]
    os.chdir("/")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return before


@app.task(executor="process")
def start_strays(ctx: Context):
    own_group = subprocess.Popen(["sleep", "100"], process_group=0)
    orphaning = {"shell": True, "stdout": subprocess.PIPE}
    orphan = subprocess.run("sleep 100 >/dev/null & echo $!", process_group=0, **orphaning)
    own_session = subprocess.Popen("(sleep 100 & echo $!); sleep 100", start_new_session=True, **orphaning)
    ctx.progress([own_group.pid, int(orphan.stdout), own_session.pid, int(own_session.stdout.readline())])
    time.sleep(100)


@app.task
async def take_signals():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


@app.task
async def exit_in_callback():
    asyncio.get_running_loop().call_soon(sys.exit)
    await asyncio.sleep(0)
    return "went on"


@app.task(executor="process", max_retries=0)
def shout():
    subprocess.run("echo out && echo error >&2", shell=True, check=True)
    return "heard"
