import json
import shlex
import signal

import pytest
from callboard import Workflow, blocking

from tests.api.cli.command import callboard, on_a_terminal, read_until, started

APP = """
import os, subprocess, time
from callboard import App, NonRetryable

print("importing")
app = App()
app.schedule("often", "* * * * * *", "chatty")

@app.task
def chatty(number: int = 0):
    print("working")
    subprocess.run(["echo", "from a child"])
    return number

@app.task
def held():
    print("holding", flush=True)
    while not os.path.exists("go"):
        time.sleep(0.01)

@app.task
async def rude():
    raise NonRetryable("\\x1b]0;title\\x07[bold]x[/oops] :smile: \\x9b2J")
"""
RUN = ("run", "flow.json", "--app", "tasks:app")


@pytest.fixture
def folder(tmp_path):
    def write(workflow):
        (tmp_path / "tasks.py").write_text(APP)
        (tmp_path / "flow.json").write_text(workflow.build().to_json())
        return tmp_path

    return write


def test_json_output_holds_only_the_run_and_is_exact(folder):
    cwd = folder(Workflow("w").gate("ask").step("a", "chatty", after="ask"))
    context = json.dumps({"number": 2**63 - 1})
    result = callboard(*RUN, "--json", "--context", context, "--approve", "ask", cwd=cwd)
    view = json.loads(result.stdout)
    assert (result.returncode, view["state"], view["context"]["a"]) == (0, "completed", 2**63 - 1)
    assert all(text in result.stderr for text in ("importing", "working", "from a child"))


def test_users_text_stays_text_on_a_terminal(folder):
    code, written = on_a_terminal(*RUN, cwd=folder(Workflow("w").step("[red]a", "rude")), COLUMNS="200")
    assert code == 1
    assert "Attempts" in written and "[red]a" in written
    assert r"\x1b]0;title\x07[bold]x[/oops] :smile: \x9b2J" in written
    assert not any(raw in written for raw in ("\x1b]", "\x07", "\x9b"))


def test_a_gate_that_nobody_can_decide_ends_the_command_once_all_else_is_done(folder):
    child = Workflow("child").gate("ask")
    cwd = folder(Workflow("w").sub_workflow("inner", child).sleep("rest", 0.3))
    result = callboard(*RUN, "--json", cwd=cwd)
    assert result.returncode == 6
    assert "step 'ask' waits for approval" in result.stderr.splitlines()[-1]
    assert json.loads(result.stdout)["steps"]["rest"]["state"] == "completed"


def test_a_stored_run_says_what_it_waits_for_and_its_key_finds_it_again(folder):
    cwd = folder(Workflow("w").step("a", "chaty").gate("ask"))
    command = (*RUN, "--db", "store.db", "--idempotency-key", "k")
    with started(*command, cwd=cwd) as process:
        assert "did you mean 'chatty'" in process.stderr.readline()
        read_until(process.stdout, "no worker serves task 'chaty'")
        read_until(process.stdout, "'ask' waits for approval")
    result = callboard(*command, "--timeout", "50ms", cwd=cwd)
    assert result.returncode == 6
    assert "had not ended after 0.05 s: step 'a': no worker serves" in result.stderr
    with blocking.Engine(cwd / "store.db") as engine:
        assert len(engine.list_runs().items) == 1
        assert engine.list_schedules().items == []


@pytest.mark.parametrize(("signals", "code", "reruns"), [(1, 143, 0), (2, 130, 1)])
def test_one_signal_drains_two_force_and_the_run_resumes(folder, signals, code, reruns):
    cwd = folder(Workflow("w").step("a", "held").step("b", "chatty", after="a"))
    with started(*RUN, "--db", "my store.db", cwd=cwd) as process:
        read_until(process.stdout, "holding")
        process.send_signal(code - 128)
        read_until(process.stderr, "Waiting for running tasks")
        if signals == 2:
            process.send_signal(signal.SIGINT)
        else:
            (cwd / "go").touch()
        assert process.wait(30) == code
        advice = process.stderr.read().partition("To carry on: callboard ")[2]
    (cwd / "go").touch()
    result = callboard(*shlex.split(advice), cwd=cwd)
    assert (result.returncode, result.stdout.count("holding")) == (0, reruns)
    with blocking.Engine(cwd / "my store.db") as engine:
        assert [run.state for run in engine.list_runs().items] == ["completed"]
