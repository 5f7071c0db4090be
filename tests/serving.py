"""Starts `callboard serve` as a real process. The `serve` fixture is in reach of every test."""

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

API_KEY = "key-of-default"
WORKER_TOKEN = "token-of-workers"
CREDENTIALS = ("--api-keys", f"{API_KEY}:default", "--worker-token", WORKER_TOKEN)
CALLBOARD = (sys.executable, "-c", "from callboard.cli import main; main(prog_name='callboard')")
PATIENCE = 60


def private_environment(folder, **variables):
    """Keeps the developer's own settings out of a test, and a test's tokens out of their home."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("CALLBOARD_")}
    homes = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "APPDATA"), str(folder))
    return {**inherited, **homes, **variables}


class ServerProcess:
    """Runs in `folder`, where its store is callboard.db unless the arguments say otherwise.

    It takes any free port, and takes the same one again if it is started again.
    """

    def __init__(self, folder, *arguments, **variables):
        self.folder, self.arguments = folder, [str(argument) for argument in arguments]
        self.environment = private_environment(folder, **variables)
        self.port, self.url, self.process = 0, None, None
        self.output = []
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115

    def start(self):
        self.process = subprocess.Popen(
            [*CALLBOARD, "serve", "--api-port", str(self.port), *self.arguments],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        lines, self.output = queue.SimpleQueue(), []
        threading.Thread(target=_read_lines, args=(self.process.stdout, lines), daemon=True).start()
        while (line := lines.get(timeout=PATIENCE)) is not None:
            self.output.append(line)
            if line.startswith("Serving on "):
                self.url = line.split()[-1]
                self.port = urlsplit(self.url).port
                return self
        pytest.fail(f"callboard serve exited with {self.wait()}:\n{self.log()}")

    def log(self):
        """All that it has written to standard error."""
        self._log.seek(0)
        return self._log.read()

    def signal(self, number=signal.SIGTERM):
        self.process.send_signal(number)

    def wait(self):
        return self.process.wait(PATIENCE)

    def stop(self):
        """Drains it, and gives its exit code."""
        self.signal()
        return self.wait()

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.wait()

    def call(self, method, path, body=None, token=API_KEY):
        """Gives the status and the decoded reply."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        try:
            headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, json.loads(reply.read() or "null")
        finally:
            connection.close()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.kill()
        self._log.close()


def _read_lines(stream, lines):
    with stream:
        for line in stream:
            lines.put(line.rstrip("\n"))
    lines.put(None)


@pytest.fixture
def serve(tmp_path):
    """`serve(*arguments, **environment)` gives a ServerProcess that is listening, and ends with the test."""
    with ExitStack() as servers:
        yield lambda *arguments, **variables: servers.enter_context(
            ServerProcess(tmp_path, *arguments, **variables)
        )
