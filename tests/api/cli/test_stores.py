import os
from urllib.parse import urlsplit

import pytest


@pytest.mark.parametrize(
    "command",
    ["workflow list", "workflow retry 1", "queue pause a", "stats", "store check", "store backup b"],
)
def test_a_mistyped_store_is_not_made(local, command):
    assert "there is no store at" in local.refusal(*command.split(), "--db", "typo.db", code=5)
    assert os.listdir() == []


def test_with_no_engine_work_is_stored_and_nothing_runs(local):
    assert "--url" in local.refusal("job", "enqueue", "echo")
    result = local("job", "enqueue", "echo", "--db", "callboard.db")
    assert "Made a new store" in result.stderr and "No engine is running" in result.stderr
    assert local.json("job", "get", result.stdout.strip())["state"] == "pending"
    local.refusal("job", "get", result.stdout.strip(), "--tenant", "acme", code=3)


def test_a_running_servers_store_is_steered_and_backed_up(local, shop_server):
    db = shop_server.folder / "callboard.db"
    result = local("job", "enqueue", "echo", "--payload", '{"value": 5}', "--wait", "--db", db)
    assert (result.stdout.endswith("echo completed: 5\n"), result.stderr) == (True, "")
    local("store", "backup", "copy.db", "--db", db)
    assert local.json("job", "get", result.stdout.split()[0], "--db", "copy.db")["result"] == 5
    assert "already exists" in local.refusal("store", "backup", "copy.db", "--db", db, code=5)
    assert "in use" in local.refusal("store", "copy", "--to", "other.db", "--db", db, code=5)


def test_an_option_overrides_the_other_kinds_variable(remote, tmp_path):
    db = str(tmp_path / "absent.db")
    assert "no store" in remote.refusal("stats", "--db", db, code=5)
    assert "both set" in remote.refusal("stats", CALLBOARD_DB=db)
    remote("stats", "--url", remote.variables["CALLBOARD_URL"], CALLBOARD_DB=db)


def test_check_reports_damage(local):
    local("job", "enqueue", "echo", "--db", "callboard.db")
    assert local.json("store", "check") == {"sound": True, "problems": []}
    with open("callboard.db", "r+b") as file:
        file.seek(8192)
        file.write(b"\xff" * 8192)
    assert local.json("store", "check", code=1)["problems"]


def test_a_copy_to_postgresql_shows_no_password(local, postgres_url):
    parts = urlsplit(postgres_url)
    password = parts.password or "hunter2"
    url = parts._replace(netloc=f"{parts.username}:{password}@{parts.hostname}:{parts.port}").geturl()
    job = local("job", "enqueue", "echo", "--db", "callboard.db").stdout.strip()
    outputs = [local.refusal("job", "list", "--db", url, code=5) for _ in range(2)]
    outputs += [
        local("store", "copy", "--to", url).output,
        local("store", "check", "--db", url).output,
        local.refusal("store", "copy", "--to", url, code=5),
        local.refusal("store", "check", url),
        local.refusal("store", "backup", url, code=5),
        local.refusal("store", "check", "--db", url.replace(parts.path, "/absent"), code=5),
    ]
    assert not [output for output in outputs if f":{password}" in output]
    assert local.json("job", "get", job, "--db", url)["task"] == "echo"
