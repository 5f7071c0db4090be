from collections import Counter
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest
from callboard import App, NonRetryable

from tests.transport.rig import served, step


async def batch(api, count, **job):
    return (await api.post("jobs/batch", {"jobs": [{"task_name": "work", **job}] * count}))["job_ids"]


async def test_a_job_has_exactly_queueflows_shape(api):
    nulls = dict.fromkeys(("priority", "timeout", "queue", "retry_backoff"))
    id = await api.enqueue(payload={"a": None}, config=nulls, run_at=None)
    job = await api.get(f"jobs/{id}")
    assert job.pop("created_at") == job["scheduled_at"] and job.pop("scheduled_at").endswith("Z")
    assert job == {
        "id": id,
        "queue_name": "default",
        "task_name": "work",
        "status": "pending",
        "config": {
            "max_retries": 3,
            "retry_delay_secs": 60,
            "retry_max_delay_secs": 3600,
            "timeout_secs": 300,
            "priority": 0,
            "retry_backoff": "exponential",
            "jitter_factor": 0.1,
        },
        "retry_count": 0,
        "delivery_count": 0,
        "payload": {"a": None},
        "metadata": {},
        "tenant_id": "default",
    }


@pytest.mark.parametrize(
    "text",
    [
        "2040-01-02T03:04:05Z",
        "2040-01-02t03:04:05.000000000z",
        "2040-01-02T04:04:05+01:00",
        "2040-01-02T03:04:05.000000+0000",
        "2040-01-02T03:04:05",
    ],
)
async def test_times_are_read_in_every_spelling(api, text):
    id = await api.enqueue(run_at=text)
    assert (await api.get(f"jobs/{id}"))["scheduled_at"] == "2040-01-02T03:04:05Z"
    assert (await api.get("jobs", created_after=text))["jobs"] == []
    # As typed into a URL, where a plus means a space.
    assert len((await api.get(f"jobs?created_before={text}"))["jobs"]) == 1


async def test_a_batch_is_stored_whole_or_not_at_all(api):
    jobs = [{"task_name": "work"}, {"task_name": "work", "config": {"max_retries": 1001}}]
    status, error = (await api.send("POST", "jobs/batch", {"jobs": jobs})).error
    assert status == 400 and error.startswith("validation error: jobs[1]: config: max_retries must be")
    assert (await api.send("POST", "jobs/batch", {"jobs": []})).status == 400
    assert "batch_jobs" in (await api.send("POST", "jobs/batch", {"jobs": jobs[:1] * 1001})).json["error"]
    assert (await api.get("stats"))["jobs_created"] == 0


async def test_a_batch_and_its_jobs_take_idempotency_keys(api):
    body = {"jobs": [{"task_name": "work", "idempotency_key": "naïve"}, {"task_name": "work"}]}
    first = await api.post("jobs/batch", body, headers={"Idempotency-Key": "b"})
    assert await api.post("jobs/batch", {**body, "idempotency_key": "b"}) == first
    single = await api.post("jobs", {"task_name": "work"}, headers={"Idempotency-Key": "naïve"})
    assert single["job_id"] == first["job_ids"][0]
    assert (await api.get("stats"))["jobs_created"] == 2


async def test_lists_page_by_cursor_or_offset_and_clamp_their_numbers(api):
    ids = await batch(api, 101)
    first = await api.get("jobs", limit=10**30, offset=-4, order_by="nonsense", include_total="true")
    assert (first["limit"], first["offset"], first["has_more"], first["total"]) == (100, 0, True, 101)
    last = await api.get("jobs", cursor=first["next_cursor"], offset=7)
    assert (last["offset"], last.keys()) == (7, {"jobs", "limit", "offset", "has_more"})
    assert [job["id"] for job in first["jobs"] + last["jobs"]] == ids[::-1]
    oldest = await api.get("jobs", limit=0, offset=2, order_by="created_at ASC", view="full")
    assert [job["id"] for job in oldest["items"]] == [ids[2]]
    assert (
        (await api.get("jobs", offset=10**30))["jobs"] == (await api.get("jobs", status="odd"))["jobs"] == []
    )
    assert (await api.send("GET", "jobs", cursor="odd")).status == 400


async def test_jobs_are_filtered_and_cancelled_in_bulk(api):
    mail = await batch(api, 3, config={"queue": "mail"})
    run = await api.submit(step("a"))
    assert [job["task_name"] for job in (await api.get("jobs", run_id=run, state="pending"))["jobs"]] == ["a"]
    assert (await api.send("POST", "jobs/cancel", {"status": "completed"})).status == 400
    assert (await api.send("POST", "jobs/cancel")).status == 400
    assert await api.post("jobs/cancel", {"queue": "mail", "limit": 2, "status": None}) == {"cancelled": 2}
    assert [job["id"] for job in (await api.get("jobs", status="cancelled"))["jobs"]] == [mail[1], mail[0]]
    assert (await api.send("POST", f"jobs/{mail[0]}/cancel")).status == 409
    assert await api.post("jobs/cancel", {"run_id": run}) == {"cancelled": 1}


async def test_dead_letters_are_replayed_in_bulk_past_the_size_of_a_page(api):
    await batch(api, 103)
    for _ in range(2):
        for lease in await api.lease(max_jobs=1000):
            await api.report("fail", lease, error="no", retryable=False)
    await api.post("dlq/1/replay")
    assert (await api.send("POST", "dlq/1/replay")).status == 409
    replays = await api.post("dlq/replay", {"limit": 101}, headers={"Callboard-Call-Id": "one"})
    assert [each["dead_letter_id"] for each in replays["results"]] == list(range(2, 103))
    assert replays["replayed"] == len({each["job_id"] for each in replays["results"]}) == 101
    assert [letter["id"] for letter in (await api.get("dlq", replayed="false", view="full"))["items"]] == [
        103
    ]
    assert (await api.send("GET", "dlq/one")).status == 400
    assert (await api.send("GET", f"dlq/{10**30}")).error == (404, f"dead letter not found: {10**30}")


async def test_a_replayed_step_keeps_its_context_and_leaves_its_run(api):
    await api.submit(step("a"), context={"x": 1})
    await api.report("fail", (await api.lease())[0], error="no", retryable=False)
    job = await api.get(f"jobs/{(await api.post('dlq/1/replay'))['job_id']}")
    assert job["payload"] == {"_context": {"x": 1}} and "workflow_id" not in job


@pytest.mark.parametrize("name", ["a/b", "{x}", "100%25", "née"])
async def test_any_queue_name_survives_the_path(api, name):
    await api.enqueue(config={"queue": name}), await api.enqueue(config={"queue": name}, delay_secs=900)
    paused = await api.post(f"queues/{quote(name, safe='')}/pause")
    assert paused == {"queue": name, "paused": True, "pending": 1, "running": 0}
    (queue,) = (await api.get("queues"))["queues"]
    assert queue.pop("oldest_pending_age_secs") >= 0
    assert queue == {**paused, "scheduled": 1}
    assert (await api.get("queues", view="full"))["queues"][0]["name"] == name
    assert (await api.send("POST", "queues/a%20b/pause")).status == 400


async def test_a_schedule_starts_a_job_or_a_workflow_in_its_time_zone(api):
    job = {"name": "j", "cron_expr": "30 9 * * *", "task_name": "t", "config": {"timeout_secs": 5}}
    id = (await api.post("cron", {**job, "timezone": "Asia/Kolkata", "queue": "q"}))["cron_id"]
    cron = await api.get(f"cron/{id}")
    assert (cron["next_run_at"][11:], cron["queue_name"], cron["config"]["timeout_secs"]) == (
        "04:00:00Z",
        "q",
        5,
    )
    assert datetime.fromisoformat(cron["next_run_at"]) - datetime.now(UTC) < timedelta(days=1)
    assert (await api.send("POST", "cron", job)).status == 409
    await api.post("cron", {**job, "replace": True})

    flow = {"name": "flow", "steps": [step("a")], "context": {"x": 1}}
    body = {"name": "w", "cron_expr": "* * * * * *", "workflow": flow, "overlap": "skip", "queue": "ticks"}
    id = (await api.post("cron", body))["cron_id"]
    (lease,) = await api.lease("ticks", wait_secs=30)
    full = await api.get(f"cron/{id}", view="full")
    assert (full["workflow"], full["overlap"], full["last_started_id"]) == (
        "flow",
        "skip",
        lease["job"]["workflow_id"],
    )
    assert lease["job"]["payload"] == {"_context": {"x": 1}}
    assert [each["task_name"] for each in (await api.get("cron"))["crons"]] == ["", "t"]
    for wrong in (
        {"task_name": "t"},
        {"timezone": "Mars/Base"},
        {"cron_expr": "61 * * * *"},
        {"workflow": None},
    ):
        assert (await api.send("POST", "cron", {**body, "name": "x", **wrong})).status == 400


async def test_a_bulk_replay_never_meets_its_own_failures_nor_steps_letters():
    app, calls = App(), Counter()

    @app.task
    async def work(n: int = -1):
        calls[n] += 1
        raise NonRetryable("still broken")

    async with served(app) as api:
        run = await api.submit({"name": "a", "task_name": "work"})
        await api.get(f"workflows/{run}", wait=20)
        jobs = [{"task_name": "work", "payload": {"n": n}} for n in range(250)]
        for id in (await api.post("jobs/batch", {"jobs": jobs}))["job_ids"]:
            await api.get(f"jobs/{id}", wait=20)
        reply = await api.post("dlq/replay", {"limit": 1000}, view="full")
        assert (reply["replayed"], reply["remaining"], reply["in_runs"]) == (250, 0, 1)
        for result in reply["results"]:
            await api.get(f"jobs/{result['job_id']}", wait=20)
        assert calls == {-1: 1} | dict.fromkeys(range(250), 2)
        assert (await api.post("dlq/replay", {"limit": 10}, view="full"))["remaining"] == 240


async def test_a_key_that_was_used_for_another_task_is_a_conflict(api):
    def jobs(*tasks, **job):
        return {"jobs": [{"task_name": task, **job} for task in tasks]}

    assert (await api.send("POST", "jobs/batch", jobs("a", "b", idempotency_key="k"))).status == 409
    assert (await api.get("jobs"))["jobs"] == []
    key = {"Idempotency-Key": "batch"}
    first = await api.post("jobs/batch", jobs("a", "b"), headers=key)
    assert await api.post("jobs/batch", jobs("a", "b"), headers=key) == first
    assert (await api.send("POST", "jobs/batch", jobs("c", "b"), headers=key)).status == 409
