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
from callboard.persistence.sqlite import file as sqlite_file
prepare = sqlite_file._prepare
sqlite_file._prepare = lambda db, path: (prepare(db, path), db.connection.pragma("synchronous", "NORMAL"))
"""
BACKUP_AND_COPY = """
import asyncio, os
from callboard import Engine
from callboard.persistence import admin

async def main():
    async with Engine("store.db") as engine:
        await engine.enqueue("t")
        os.write(1, b"done with store.db")
    for call, target in ((admin.backup, "backup.db"), (admin.copy, "copy.db")):
        await call("store.db", target)
        os.write(1, f"done with {target}".encode())

asyncio.run(main())
"""


@pytest.fixture
def strace(tmp_path):
    if not shutil.which("strace"):
        give_up("strace is not installed")
    calls = "trace=write,writev,pwrite64,sendto,sendmsg,fsync,fdatasync,/rename"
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


def test_a_new_store_a_backup_and_a_copy_are_flushed_with_their_folder(strace, tmp_path):
    subprocess.run([*strace, sys.executable, "-c", BACKUP_AND_COPY], cwd=tmp_path, check=True)
    until(lambda: "done with copy.db" in (tmp_path / "trace").read_text())
    store, backup, copy, _ = re.split(r'"done with \S+"', (tmp_path / "trace").read_text())

    def call(name, file):
        return rf"{name}\(\d+<[^>]*{re.escape(file)}>.*"

    folder = call("sync", tmp_path.name)
    for calls, log in ((store, "store.db-wal"), (copy, "copy.db-wal")):
        assert re.search(call("pwrite64", log) + folder, calls, re.S)
    assert re.search(call("sync", "/backup") + r'rename[^\n]*/backup\.db".*' + folder, backup, re.S)
    assert "sync(" in [line for line in copy.splitlines() if "/copy.db>" in line.partition(",")[0]][-1]


def test_a_201_is_sent_only_after_the_flush(strace, serve, tmp_path, monkeypatch):
    launch_under(monkeypatch, strace)
    server = serve(*CREDENTIALS)
    ids = [enqueue(server, "t") for _ in range(JOBS)]
    assert stories(tmp_path / "trace", ids) == [["written", "flushed", "replied"]] * JOBS
