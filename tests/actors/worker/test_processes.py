import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from callboard.actors.tasks.task import Task
from callboard.actors.worker.process_pool import usable_cpus
from callboard.workflow.errors import Conflict

from tests.actors.worker.process_tasks import app, ended
from tests.actors.worker_rig import attempt, turns, working

SCRIPT = """
import asyncio, dataclasses, os, re, signal, threading
from callboard.app import App
from tests.actors.worker_rig import working

app = App()

@dataclasses.dataclass
class Box:
    n: int

@app.task(executor="process")
def double(box: Box):
    return box.n * 2

@app.task(executor="process")
def hold_the_gil():
    print(os.getpid())
    re.match("(a+)+$", "a" * 60 + "b")

@app.task(executor="process")
def pid():
    return os.getpid()

@app.task
def never():
    started.set()
    threading.Event().wait()

started = threading.Event()

async def main():
    async with working(*app.tasks.values()) as rig:
        {body}

if {guard}:
    @app.task(executor="process")
    def hidden(): ...
    asyncio.run(main())
"""


@contextmanager
def script(folder, *body, guard="__name__ == '__main__'"):
    path = folder / "my script.py"
    path.write_text(SCRIPT.format(body="\n        ".join(body), guard=guard))
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    with subprocess.Popen(
        [sys.executable, "-u", path], stdout=subprocess.PIPE, text=True, env=environment, process_group=0
    ) as process:
        try:
            yield process
        finally:
            process.kill()


async def test_one_process_serves_attempt_after_attempt(capfd):
    async with working(*app.tasks.values()) as rig:
        pid = await rig.result("pid")
        assert pid != os.getpid()

        context = {"day": "2026-01-02", "other": [1]}
        assert await rig.result("talk", context=context) == [2026, [1], ["day", "other"], "new-1"]
        assert "half" in rig.heard
        assert rig.enqueued[0][1].options == (("priority", 2),)
        assert capfd.readouterr() == ("to stdout\n", "to stderr\n")

        rig.enqueue_error = Conflict("no", "paused")
        assert await rig.result("conflict") == "paused"

        text = "é\n\0" * 200_000
        assert await rig.result("echo", args=[text]) == text
        assert "parameter 'text'" in (await rig.attempt("echo", args=[1])).error
        declined = await rig.attempt("decline")
        assert (declined.ending, declined.error) == ("refused", "NonRetryable: declined")
        assert "in decline" in declined.traceback

        assert await rig.result("pid") == pid
    assert await ended(pid)


async def test_a_dead_process_is_a_lost_delivery_and_is_replaced():
    async with working(*app.tasks.values(), concurrency=1) as rig:
        jobs = [rig.start("die", args=[by_signal]) for by_signal in (False, True)]
        exited, killed = [await rig.outcome(job) for job in jobs]
    assert rig.heard == ["dying", "lost", "dying", "lost"]
    assert "exited with code 7" in exited.error
    assert "killed by signal 9" in killed.error


async def test_a_timeout_or_revoke_kills_the_process_and_waiting_for_one_is_free():
    async with working(*app.tasks.values(), concurrency=1) as rig:
        first, dropped, second = rig.start("hang"), rig.start("hang"), rig.start("hang", timeout=1)
        pids = await rig.first_progress(first)
        rig.worker.revoke(dropped, 1)
        rig.clock.advance(10)
        assert (await rig.outcome(first)).ending == "timed_out"
        assert await ended(*pids)

        pids = await rig.first_progress(second)
        rig.worker.revoke(second, 1)
        assert (await rig.outcome(second)).ending == "released"
        assert await ended(*pids)


async def test_there_is_one_process_for_each_cpu_and_drain_hands_back_those_waiting():
    async with working(*app.tasks.values(), concurrency=1000) as rig:
        for _ in range(usable_cpus() + 3):
            rig.start("hang")
        await turns()
        draining = asyncio.create_task(rig.worker.drain(5))
        await turns()
        assert rig.heard.count("released") == 3
        rig.clock.advance(5)
        await draining
    assert rig.heard.count("released") == usable_cpus() + 3


def replaced(): ...


async def test_a_function_that_its_name_no_longer_leads_to_is_refused(monkeypatch):
    task = Task(replaced, executor="process")
    monkeypatch.setitem(globals(), "replaced", print)
    outcome = await attempt(task)
    assert outcome.ending == "refused"
    assert "a process cannot import it" in outcome.error


def test_a_script_runs_its_own_tasks_keeps_ctrl_c_and_exits_despite_a_hung_thread(tmp_path):
    with script(
        tmp_path,
        "print((await rig.attempt('hidden')).error)",
        "before = await rig.result('pid')",
        "signal.signal(signal.SIGINT, lambda *_: None)",
        "os.killpg(0, signal.SIGINT)",
        "print([await rig.result('double', args=[{'n': 2}]), await rig.result('pid') - before])",
        "rig.start('never'), started.wait()",
    ) as process:
        hidden, results = process.communicate(timeout=30)[0].splitlines()
    assert 'must be defined outside `if __name__ == "__main__":`' in hidden
    assert (json.loads(results), process.returncode) == ([4, 0], 0)


def test_a_script_without_a_guard_is_told_to_add_one(tmp_path):
    with script(tmp_path, "print((await rig.attempt('pid')).error)", guard="True") as process:
        assert "importing it starts an engine" in process.communicate(timeout=30)[0]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the child must be able to run Python code")
async def test_a_busy_process_dies_with_a_parent_that_is_killed(tmp_path):
    with script(tmp_path, "await rig.attempt('hold_the_gil')") as process:
        child = int(process.stdout.readline())
    try:
        assert await ended(child)
    except TimeoutError:
        os.kill(child, signal.SIGKILL)
        raise
