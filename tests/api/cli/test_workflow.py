import json
import re

import pytest
from rich.cells import cell_len

GATE = {"name": "ask", "gate": {"message": "Ship it?"}}
ECHO = {"name": "say", "task_name": "echo"}
HOSTILE = "[red]x[/red]:smile:\x1b[2J\x9b\u202e\r\nState  completed"


def test_a_failed_run_is_found_explained_and_resumed_in_two_commands(remote, tmp_path):
    charge = {"name": "charge", "task_name": "fails_until", "depends_on": ["say"]}
    run = remote.start(ECHO, charge, name="checkout", marker=str(tmp_path / "up"))
    assert "checkout failed" in remote("workflow", "wait", run, code=1).stdout
    report = remote("workflow", "get", run).stdout
    assert 'raise ConnectionError("the bank is down")' in report
    assert f"callboard workflow retry {run}" in report
    assert f"workflow retry {run}" in remote.refusal("workflow", "resume", run, code=4)

    (tmp_path / "up").touch()
    _, row = remote("workflow", "list", "--failed", "--name", "checkout").stdout.splitlines()
    assert row.startswith(run) and row.endswith("ConnectionError: the bank is down")
    assert "checkout completed" in remote("workflow", "retry", row.split()[0], "--wait").stdout
    assert [step["attempts"] for step in remote.json("workflow", "steps", run)] == [1, 1]


def test_a_failure_inside_a_child_runs_fan_out_is_explained(remote):
    fan = {"name": "each", "task_name": "refuse", "fan_out": {"path": "texts"}}
    child = {"name": "inner", "context": {"texts": ["no stock"]}, "steps": [fan]}
    run = remote.start({"name": "sub", "workflow": child}, name="outer")
    remote("workflow", "wait", run, code=1)
    assert re.search(r"Step each, item 0 .*\n  \| Traceback", remote("workflow", "get", run).stdout)
    (inner,) = remote("workflow", "list", "--parent", run, "--ids").stdout.split()
    assert f"through its parent: callboard workflow get {run}" in remote("workflow", "get", inner).stdout
    assert inner not in remote("workflow", "list", "--ids").stdout
    assert inner in remote("workflow", "list", "--children", "--ids").stdout


@pytest.mark.parametrize("as_children", [False, True])
def test_a_fan_outs_failure_is_explained_however_many_came_after_it(remote, as_children):
    def fan(name, path, **more):
        work = {"task_name": "refuse"}
        if as_children:
            fails = {"name": name, "task_name": "refuse", "payload": {"text": name}}
            work = {
                "workflow": {"name": "inner", "steps": [{**fails, "when": {"path": "item", "value": "x"}}]}
            }
        return {"name": name, **work, "fan_out": {"path": path, **more}}

    first = fan("first", "few") | {"on_failure": "continue"}
    later = fan("later", "many", tolerate=60) | {"depends_on": "first"}
    run = remote.start(first, later, few=["", "x"], many=["x"] * 60)
    remote("workflow", "wait", run, code=1)
    assert re.search(r"Step first.*\n  \| Traceback", remote("workflow", "get", run).stdout)


def test_a_time_that_was_printed_can_be_typed_back(remote):
    run = remote.start(GATE)
    created = re.search(r"Created +(.*)", remote("workflow", "get", run).stdout)[1]
    assert run in remote("workflow", "list", "--since", created, "--ids").stdout
    assert run not in remote("workflow", "list", "--until", created, "--ids").stdout


def test_gates_are_listed_and_decided(remote):
    first, second = remote.start(GATE), remote.start(GATE)
    assert re.search(rf"{first} .* ask .* Ship it\?", remote("workflow", "gates", "--all").stdout)
    assert "waits for approval" in remote.refusal("workflow", "wait", first, "--timeout", "1ms", code=6)
    assert "did you mean 'ask'" in remote.refusal("workflow", "approve", first, "aks", code=3)
    remote("workflow", "approve", first, "ask", "--by", "ops", "--data", '{"n": 18446744073709551615}')
    approval = {"approved": True, "by": "ops", "data": {"n": 2**64 - 1}}
    assert remote.json("workflow", "wait", first)["context"]["ask"] == approval
    remote.refusal("workflow", "reject", first, "ask", code=4)
    remote("workflow", "reject", second, "ask", "--reason", "too risky", LOGNAME="night-shift")
    assert re.search("rejected +night-shift +too risky", remote("workflow", "history", second).stdout)


def test_one_refused_id_does_not_stop_the_others(remote):
    run = remote.start(GATE)
    assert remote.json("workflow", "pause", run)["state"] == "paused"
    assert remote.json("workflow", "resume", run)["state"] == "running"
    result = remote("workflow", "cancel", "absent", run, code=3)
    assert ("absent" in result.stderr, result.stdout) == (True, f"Run {run} of w is cancelled\n")


def test_a_run_is_watched_analyzed_drawn_and_exported(remote):
    run = remote.start(ECHO, {**ECHO, "name": "again", "depends_on": ["say"]})
    assert re.search(r"again +completed", remote("workflow", "watch", run).stdout)
    events = [json.loads(line) for line in remote("workflow", "watch", run, "--json").stdout.splitlines()]
    assert events == remote.json("workflow", "history", run)
    assert {each["step"] for each in remote.json("workflow", "history", run, "--step", "say")} == {"say"}
    assert "say > again" in remote("workflow", "analyze", run).stdout
    assert "completed" in remote("workflow", "diagram", run, "--format", "dot").stdout
    exported = remote("workflow", "definition", run).stdout
    assert remote.json("workflow", "create", "-f", "-", "--wait", input=exported)["state"] == "completed"


def test_files_are_checked_and_drawn_with_no_server(local, tmp_path):
    (tmp_path / "good.yaml").write_text("name: w\nsteps:\n  - {name: a, task_name: t}\n")
    (tmp_path / "bad.yaml").write_text("name: w\nsteps:\n  - {name: a, task_name: t, depends_on: [a]}\n")
    result = local("workflow", "validate", "bad.yaml", "good.yaml", code=2)
    assert result.stderr.startswith("Error: bad.yaml: ")
    assert result.stdout == "good.yaml is valid: workflow w, 1 step\n"
    assert local.json("workflow", "validate", "bad.yaml", code=2)["valid"] is False
    assert local("workflow", "diagram", "good.yaml").stdout.startswith("graph TD")
    assert local.json("workflow", "analyze", "good.yaml")["levels"] == [["a"]]
    local.refusal("workflow", "create", "-f", "bad.yaml", "--db", "new.db")
    assert not (tmp_path / "new.db").exists()


@pytest.mark.parametrize("charset", ["utf-8", "ascii"])
def test_hostile_text_stays_text_and_fits_the_terminal(remote, charset):
    name = "[bold]\x1b]0;t\x07\u202e文書" * 4
    run = remote.start({"name": name, "task_name": "refuse"}, name=name, text=HOSTILE)
    job = remote.json("workflow", "wait", run, code=1)["steps"][name]["job_id"]
    lists = [("workflow", "list"), ("job", "list"), ("dlq", "list")]
    lists += [("workflow", command, run) for command in ("steps", "history", "analyze")]
    others = [("job", "get", job), ("workflow", "get", run), ("workflow", "diagram", run)]
    for command in lists + others:
        text = remote(*command, charset=charset, TTY_COMPATIBLE="1", NO_COLOR="1", COLUMNS="80").stdout
        assert text.replace("\n", "").isprintable(), command
        assert not re.search("^State +completed", text, re.M)
        assert command in others or max(map(cell_len, text.splitlines())) <= 80, text
        assert remote(*command, "--json").stdout.replace("\n", "").isprintable()
    assert r"[red]x[/red]:smile:\x1b[2J\x9b\u202e\r\n" in remote("workflow", "get", run).stdout
