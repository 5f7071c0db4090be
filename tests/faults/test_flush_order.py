"""The system calls of a real process: the log is written, then flushed, and only then is the caller told."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.faults.conftest import give_up
from tests.faults.server import enqueue, launch_under, until
from tests.serving import CREDENTIALS

JOBS = 5
EMBEDDED = f"""
import asyncio, os
from callboard import Engine

async def main():
    async with Engine("store.db") as engine:
        for number in range({JOBS}):
            job = await engine.enqueue("t")
            os.write(1, job.id.encode() + b"\\n")

asyncio.run(main())
"""
WITHOUT_FLUSHES = """
from callboard.persistence import sqlite_file
switch = sqlite_file._switch_to_wal
sqlite_file._switch_to_wal = lambda db: (switch(db), db.connection.execute("PRAGMA synchronous = NORMAL"))
"""


@pytest.fixture
def strace(tmp_path):
    if not shutil.which("strace"):
        give_up("strace is not installed")
    calls = "trace=write,writev,pwrite64,sendto,sendmsg,fsync,fdatasync"
    # -D leaves the traced process as our own child, and -y names each descriptor's file.
    return ["strace", "-D", "-f", "--seccomp-bpf", "-y", "-s", "8192", "-e", calls, "-o", tmp_path / "trace"]


def story(trace, job_id):
    """What happened up to the first reply that names the job."""
    events, flushing = [], set()
    for line in trace.read_text().splitlines():
        thread, _, call = line.partition(" ")
        on_log = "-wal>" in call.partition(",")[0]
        if on_log and "sync(" in call and events:
            flushing.add(thread)
        elif job_id in call and on_log:
            events, flushing = ["written"], set()
        elif job_id in call and re.match(r"\s*\w+\(\d+<(socket|pipe):", call):
            return [*events, "replied"]
        if thread in flushing and re.search(r"sync.*\) += 0", call):
            flushing.remove(thread)
            events = ["written", "flushed"]
    return None


def stories(trace, ids):
    until(lambda: story(trace, ids[-1]))
    return [story(trace, id) for id in ids]


@pytest.mark.parametrize(
    ("prelude", "expected"),
    [("", ["written", "flushed", "replied"]), (WITHOUT_FLUSHES, ["written", "replied"])],
    ids=["as it is", "the trace would show a missing flush"],
)
def test_enqueue_returns_only_after_the_flush(strace, tmp_path, prelude, expected):
    command = [*strace, sys.executable, "-c", prelude + EMBEDDED]
    ids = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    assert stories(tmp_path / "trace", ids) == [expected] * JOBS


def test_a_201_is_sent_only_after_the_flush(strace, serve, tmp_path, monkeypatch):
    launch_under(monkeypatch, strace)
    server = serve(*CREDENTIALS)
    ids = [enqueue(server, "t") for _ in range(JOBS)]
    assert stories(tmp_path / "trace", ids) == [["written", "flushed", "replied"]] * JOBS
