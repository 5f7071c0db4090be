import json
import signal
import subprocess
import sys
import time
from collections import namedtuple
from pathlib import Path

import pytest

from tests.api.cluster.rig import PATIENCE, until

Note = namedtuple("Note", "kind node at value")


class Nodes:
    """Real processes of node.py, and what they have noted."""

    def __init__(self, folder):
        self.store = str(folder / "store.db")
        self.processes = {}
        self._path = folder / "notes"
        self._path.touch()
        self._notes, self._read = [], 0

    async def start(self, *names, **options):
        for name in names:
            script = Path(__file__).with_name("node.py")
            command = [sys.executable, script, self.store, self._path, name, json.dumps(options)]
            self.processes[name] = subprocess.Popen(command)
        for name in names:
            process = self.processes[name]
            await until(lambda: self.notes("role", node=name) or process.poll(), every=0.02)  # noqa: B023
            assert process.returncode is None, f"node {name} did not start"

    def notes(self, kind, *, node=None, since=0, value=None):
        with self._path.open("rb") as file:
            file.seek(self._read)
            for line in file:
                if line.endswith(b"\n"):
                    self._read += len(line)
                    self._notes.append(Note(*json.loads(line)))
        return [
            note
            for note in self._notes
            if note.kind == kind
            and node in (None, note.node)
            and note.at > since
            and value in (None, note.value)
        ]

    async def first(self, kind, **which):
        await until(lambda: self.notes(kind, **which), every=0.02)
        return self.notes(kind, **which)[0]

    @property
    def leader(self):
        return self.notes("role", value="leader")[-1].node

    def signal(self, name, number):
        """Gives the time. The process is not waited for, so one that is killed stays a zombie."""
        now = time.monotonic()
        self.processes[name].send_signal(number)
        return now

    def release(self):
        Path(f"{self._path}.release").touch()

    async def stop(self, *names):
        """A call that raised in one of them shows in its exit code."""
        processes = [self.processes[name] for name in names]
        for name in names:
            self.signal(name, signal.SIGTERM)
        await until(lambda: all(process.poll() is not None for process in processes), every=0.02)
        assert [process.returncode for process in processes] == [0] * len(names)


@pytest.fixture
def nodes(tmp_path):
    nodes = Nodes(tmp_path)
    yield nodes
    for process in nodes.processes.values():
        process.kill()
        process.wait(PATIENCE)


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    return tmp_path / "store.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")
