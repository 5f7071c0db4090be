import json
import re

import pytest


def test_a_job_is_enqueued_and_its_result_is_exact(remote):
    payload = json.dumps({"value": 2**64 - 1})
    options = ("--priority", 7, "--attempt-timeout", "2m", "--idempotency-key", "exact")
    job = remote.json("job", "enqueue", "echo", "--payload", payload, "--wait", *options)
    assert (job["result"], job["options"]["priority"], job["options"]["timeout"]) == (2**64 - 1, 7, 120)
    assert remote("job", "enqueue", "echo", *options).stdout == job["id"] + "\n"
    assert remote("job", "wait", job["id"]).stdout == f"echo completed: {2**64 - 1}\n"
    assert re.search(rf"Result +{2**64 - 1}\n", remote("job", "get", job["id"]).stdout)


def test_lists_page_past_the_servers_page_size_and_a_filter_cancels_them_all(remote, tmp_path):
    (tmp_path / "many.json").write_text(json.dumps([{"n": n} for n in range(230)]), "utf-16")
    ids = remote("job", "enqueue", "unserved", "--payloads", f"@{tmp_path / 'many.json'}").stdout.split()
    other = remote("job", "enqueue", "other", "--run-at", "2999-01-01T00:00Z").stdout.strip()
    listing = ("job", "list", "--task", "unserved", "--oldest-first")
    first = remote.json(*listing, "--limit", 130, "--total")
    rest = remote(*listing, "--cursor", first["next_cursor"], "--all", "--ids").stdout.split()
    assert ([job["id"] for job in first["items"]], first["total"], rest) == (ids[:130], 230, ids[130:])
    assert f"--cursor {ids[19]}" in remote(*listing).stderr
    assert remote(*listing, "--until", "1h").stderr == "No jobs.\n"
    assert "no worker serves" in remote.refusal("job", "wait", ids[0], "--timeout", 0, code=6)

    remote("job", "cancel", ids[0])
    assert remote.json("job", "cancel", "--all", "--task", "unserved") == {"cancelled": 229}
    remote("job", "wait", ids[-1], code=1)
    assert remote.json("job", "get", other)["state"] == "pending"


def test_dead_letters_are_replayed_one_or_many(remote, tmp_path):
    payload = json.dumps({"marker": str(tmp_path / "up")})
    for _ in range(3):
        remote("job", "enqueue", "fails_until", "--payload", payload, "--queue", "bank", "--wait", code=1)
    letter, *_ = remote("dlq", "list", "--queue", "bank", "--ids").stdout.split()
    assert "raise ConnectionError" in remote("dlq", "get", letter).stdout
    (tmp_path / "up").touch()
    remote("job", "wait", remote.json("dlq", "replay", letter)["replay_job_id"])
    assert "already replayed" in remote.refusal("dlq", "replay", letter, code=4)
    assert remote("dlq", "replay", "--all", "--queue", "bank").stdout.count("Replayed") == 2
    assert remote.json("dlq", "list", "--queue", "bank", "--not-replayed")["items"] == []


def test_replay_all_leaves_steps_letters_alone(remote, tmp_path):
    step = {"name": "a", "task_name": "fails_until", "payload": {"marker": str(tmp_path / "up")}}
    flow = json.dumps({"name": "w", "steps": [{**step, "config": {"queue": "steps"}}]})
    remote("workflow", "create", "-f", "-", "--wait", input=flow, code=1)
    replay = remote("dlq", "replay", "--all", "--queue", "steps")
    assert "Replayed" not in replay.stdout and "left alone (1)" in replay.stderr


def test_a_schedule_from_creation_to_deletion(remote):
    create = ("cron", "create", "leap", "0 3 29 2 *")
    made = remote.json(*create, "--task", "echo", "--timezone", "Asia/Tokyo")
    assert made["next_run_at"].endswith("-02-28T18:00:00Z")
    remote.refusal(*create, "--task", "echo", code=4)
    flow = '{"name": "report", "steps": [{"name": "a", "task_name": "echo"}]}'
    assert "workflow report" in remote(*create, "-f", "-", "--replace", input=flow).stdout
    remote("cron", "pause", "leap")
    assert re.search("leap .* paused", remote("cron", "list").stdout)
    assert remote.json("cron", "resume", "leap")["enabled"]
    remote("cron", "delete", "leap")
    remote.refusal("cron", "get", "leap", code=3)


def test_a_queue_is_paused_and_a_misspelt_one_is_not(remote):
    remote("queue", "pause", "mail", "--new")
    job = remote("job", "enqueue", "echo", "--queue", "mail").stdout.strip()
    assert re.search("mail +paused +1 ", remote("queue", "list").stdout)
    assert "did you mean 'mail'" in remote.refusal("queue", "pause", "mial", code=3)
    remote("queue", "resume", "mail")
    remote("job", "wait", job)


def test_workers_tasks_stats_and_the_cache(remote):
    remote("workflow", "wait", remote.start({"name": "a", "task_name": "echo", "cache": True}))
    assert remote.json("cache", "clear", "echo") == {"cleared": 1}
    assert remote.json("workers")[0]["id"] in remote("workers").stdout
    assert re.search("fails_until +marker +max_retries=0", remote("tasks").stdout)
    assert re.search(rf"completed +{remote.json('stats')['runs']['completed']} ", remote("stats").stdout)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("workflow lsit", 2, "list"),
        ("workflow get absent", 3, "absent"),
        ("workflow list --state faild", 2, "'failed'"),
        ("workflow list --since 2030-01-31", 2, "has no time zone"),
        ("workflow list --since 99999999999d", 2, "is not a time"),
        ("workflow list --cursor nonsense", 2, "cursor"),
        ("workflow list --token wrong", 5, "token"),
        ("workflow list --tenant acme", 2, "the token decides"),
        ("job enqueue echo --token only-reads", 5, "read-only"),
        ("job enqueue echo --payload @absent.json", 2, "cannot read absent.json"),
        ("job enqueue echo --payloads [1]", 2, "object"),
        ("job enqueue echo --jitter nan", 2, "jitter"),
        ("job cancel", 2, "either ids, or --all"),
        ("job cancel 1 --task echo", 2, "either ids, or --all"),
        ("dlq get one", 2, "not a valid integer"),
        ("dlq replay", 2, "either ids, or --all"),
        ("cron create a b --task echo", 2, "cron"),
        ("cron create a @daily", 2, "either --task or --file"),
        ("cache clear", 2, "either a TASK or --all"),
    ],
)
def test_a_mistake_gets_one_line_and_its_exit_code(remote, arguments, code, message):
    assert message in remote.refusal(*arguments.split(), code=code, CALLBOARD_ALL="1")
