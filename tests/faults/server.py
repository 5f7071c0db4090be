"""A real `callboard serve` with the handlers in tasks.py, and calls to it."""

import sys
import time
from pathlib import Path

from tests import serving
from tests.serving import CREDENTIALS, PATIENCE

ARGUMENTS = (*CREDENTIALS, "--app", "tests.faults.tasks:app")
ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).resolve().parents[2])}


def launch_under(monkeypatch, wrapper, prelude="pass"):
    """Later servers run inside that command, and run that Python first."""
    command = (*wrapper, sys.executable, "-c", f"{prelude}\n{serving.CALLBOARD[-1]}")
    monkeypatch.setattr(serving, "CALLBOARD", command)


def enqueue(server, task, payload=None, **config):
    body = {"task_name": task, "payload": payload, "config": config}
    status, reply = server.call("POST", "/api/v1/jobs", body)
    assert status == 201, reply
    return reply["job_id"]


def job(server, job_id):
    status, view = server.call("GET", f"/api/v1/jobs/{job_id}?view=full")
    assert status == 200, view
    return view


def ended(server, job_id):
    until(lambda: job(server, job_id)["ended_at"])
    return job(server, job_id)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def peak_memory(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])
