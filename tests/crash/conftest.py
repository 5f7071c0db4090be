import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import anyio
import pytest
from callboard import Engine

PATIENCE = 60


class Site:
    """A store, and the one process at a time that has it open."""

    def __init__(self, folder):
        self.store = folder / "store.db"
        self.process = None
        self.lives = []
        """For each process so far, the notes that have been read from it."""
        self._folder = folder
        self._file = None

    def inspect(self):
        """An engine that runs no handlers, for between two processes."""
        return Engine(self.store)

    def launch(self, **options):
        self.close()
        path = self._folder / f"notes-{len(self.lives)}"
        self._file, self._unread = path.open("a+"), ""
        self.lives.append([])
        victim = Path(__file__).with_name("victim.py")
        command = [sys.executable, victim, self.store, path, json.dumps(options)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE)

    def notes(self, kind):
        """The latest process's."""
        *lines, self._unread = (self._unread + self._file.read()).split("\n")
        self.lives[-1] += map(json.loads, lines)
        return [note[1:] for note in self.lives[-1] if note[0] == kind]

    def began(self):
        return [name for name, *_ in self.notes("began")]

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while True:
            alive = self.process.poll() is None
            if condition():
                return
            assert alive, f"the process ended with {self.process.returncode}"
            assert time.monotonic() < deadline, f"it got no further than {self.lives[-1][-5:]}"
            await anyio.sleep(0.002)

    async def until_begun(self, *names):
        await self.until(lambda: set(names) <= set(self.began()))

    def end(self, how=signal.SIGKILL):
        """Gives the exit status."""
        self.process.send_signal(how)
        return self.process.wait(PATIENCE)

    def close(self):
        if self.process is not None:
            self.end()
            self.process.stdin.close()
            self._file.close()


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    site.close()
