"""Signals as a service manager or a closing terminal sends them."""

import os
import signal
import subprocess
import sys
import time

import pytest
from callboard import blocking

from tests.api.cli.command import environment, read_until, started
from tests.handlers import chores
from tests.serving import API_KEY, CREDENTIALS, WORKER_TOKEN, ServerProcess


def until(probe):
    gives_up_at = time.monotonic() + 60
    while not (found := probe()):
        assert time.monotonic() < gives_up_at
        time.sleep(0.01)
    return found


@pytest.mark.parametrize("names", ["SIGTERM SIGHUP", "SIGHUP"])
def test_a_process_handler_drains_when_every_process_is_signalled(tmp_path, names):
    arguments = ("serve", "--mode", "worker", "--db", "s.db", "--app", chores.__file__)
    with started(*arguments, cwd=tmp_path) as server:
        read_until(server.stdout, "Running tasks")
        with blocking.Engine(tmp_path / "s.db", passive=True) as engine:
            job = engine.enqueue("wait_for_file", {"path": "go"})
            pids = until(lambda: job.get().progress)
            for name in names.split():
                for pid in pids:
                    os.kill(pid, signal.Signals[name])
                if name == names.split()[0]:
                    read_until(server.stderr, "Waiting for running tasks")
            (tmp_path / "go").touch()
            assert [attempt.ending for attempt in job.wait(30).attempts] == ["completed"]
        assert server.wait(30) == 0


def test_worker_processes_count_a_signal_to_all_of_them_once(tmp_path):
    with ServerProcess(tmp_path, *CREDENTIALS) as server, blocking.Client(server.url, API_KEY) as client:
        arguments = ("worker", chores.__file__, "--processes", 1, "--url", server.url)
        with started(*arguments, "--token", WORKER_TOKEN, cwd=tmp_path) as parent:
            job = client.enqueue("wait_for_file", {"path": "go"})
            for pid in until(lambda: job.get().progress):
                os.kill(pid, signal.SIGTERM)
            read_until(parent.stderr, "Waiting for running tasks")
            parent.terminate()
            read_until(parent.stderr, "Waiting for running tasks")
            (tmp_path / "go").touch()
            assert parent.wait(30) == 0
        assert [attempt.ending for attempt in job.get().attempts] == ["completed"]


def test_a_server_started_with_its_output_closed_works(tmp_path):
    serve = [sys.executable, "-m", "callboard", "serve", "--mode", "worker", "--db", "s.db"]
    command = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *serve, "--app", chores.__file__]
    with subprocess.Popen(command, cwd=tmp_path, env=environment()) as server:
        try:
            with blocking.Engine(tmp_path / "s.db", passive=True) as engine:
                assert engine.enqueue("shout").wait(30).result == "heard"
            server.terminate()
            assert server.wait(30) == 0
        finally:
            server.kill()
