"""QueueFlow's published Python SDK, unchanged, against a real `callboard serve`."""

import inspect
import json
import subprocess
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
import queueflow as sdk
from queueflow import api as generated
from queueflow.exceptions import ApiException
from queueflow.facade import NonRetryableError, QueueFlow, wf

from tests.serving import API_KEY, CREDENTIALS, WORKER_TOKEN, ServerProcess

ORDER = """{
  "name": "order_123",
  "context": { "source": "web" },
  "metadata": { "app": "shop" },
  "steps": [
    { "name": "validate", "task_name": "validate_order", "payload": { "order_id": 123 } },
    { "name": "charge",   "task_name": "charge_payment", "depends_on": ["validate"],
      "config": { "max_retries": 4, "retry_delay_secs": 2, "jitter_factor": 0.2 } },
    { "name": "fraud",    "task_name": "fraud_check",    "depends_on": ["validate"], "on_failure": "halt" },
    { "name": "reserve",  "task_name": "reserve_stock",  "depends_on": ["charge", "fraud"] },
    { "name": "confirm",  "task_name": "send_confirmation", "depends_on": ["reserve"], "on_failure": "skip" },
    { "name": "ship",     "task_name": "notify_warehouse",  "depends_on": ["reserve"], "on_failure": "continue" }
  ]
}"""  # noqa: E501
CURL = """curl -s -X POST http://localhost:8000/api/v1/workflows \\
  -H 'Authorization: Bearer <tenant-token>' -H 'Content-Type: application/json' \\
  -d @order.json"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    keys = f"{API_KEY}:default,tour:tourist,reader:default:ro"
    with ServerProcess(tmp_path_factory.mktemp("sdk"), *CREDENTIALS, "--api-keys", keys, "--dev") as server:
        yield server
        assert server.stop() == 0
        assert " ERROR callboard.http" not in server.log()


@pytest.fixture
def qf(server):
    return QueueFlow(server.url, API_KEY, WORKER_TOKEN)


@contextmanager
def working(qf, queue, handlers):
    stop = threading.Event()
    options = {"stop": stop, "concurrency": 4, "poll_wait_secs": 1}
    worker = threading.Thread(target=qf.run_worker, args=(queue, handlers), kwargs=options)
    worker.start()
    try:
        yield
    finally:
        stop.set()
        worker.join()


def sdk_calls():
    """Each call has three methods, of which one has this ending."""
    return {
        (kind, name.removesuffix("_with_http_info"))
        for _, kind in inspect.getmembers(generated, inspect.isclass)
        for name in vars(kind)
        if name.endswith("_with_http_info")
    }


def keys_dropped(sent, kept):
    """The Python SDK ignores a key that it does not know, which the Go SDK would refuse."""
    if isinstance(sent, list):
        return [key for pair in zip(sent, kept, strict=True) for key in keys_dropped(*pair)]
    if isinstance(sent, dict):
        return [
            each for key in sent for each in (keys_dropped(sent[key], kept[key]) if key in kept else [key])
        ]
    return []


@pytest.fixture
def called(monkeypatch):
    """The SDK's calls that have succeeded. Each reply is also checked for keys that the SDK lacks."""
    names = set()

    def recording(name):
        def call(self, *args, **keywords):
            if name.startswith("stream"):
                # The SDK cannot decode events, so this is the form of the call that its users need.
                stream = getattr(self, f"{name}_without_preload_content")(*args, **keywords)
                assert (stream.status, stream.headers["Content-Type"]) == (200, "text/event-stream")
                names.add(name)
                return stream.read().decode()
            reply = getattr(self, f"{name}_with_http_info")(*args, **keywords)
            if hasattr(reply.data, "to_dict"):
                assert keys_dropped(json.loads(reply.raw_data), reply.data.to_dict()) == [], name
            names.add(name)
            return reply.data

        return call

    for kind, name in sdk_calls():
        monkeypatch.setattr(kind, name, recording(name))
    return names


def last_event(stream):
    name, data = stream.strip().split("\n\n")[-1].split("\n")
    assert name == "event: status"
    return data.removeprefix("data: ")


def tour_jobs(qf):
    job = qf.create_job("echo", {"hi": None}, priority=2, timeout=9, idempotency_key="once")
    assert (job.config.priority, job.config.timeout_secs, job.config.retry_delay_secs) == (2, 9, 60)
    assert qf.create_job("echo", idempotency_key="once").id == job.id
    done = sdk.Job.from_json(last_event(qf.jobs.stream_job_events(job.id)))
    assert (done.status, done.result) == ("completed", {"hi": None, "echoed": True})

    later = datetime.now(UTC) + timedelta(days=1)
    requests = [sdk.CreateJobRequest(task_name="later", payload={"n": n}, run_at=later) for n in range(3)]
    batch = qf.jobs.create_batch_jobs(sdk.CreateBatchJobsRequest(jobs=requests))
    assert (batch.count, qf.jobs.get_job(batch.job_ids[2]).scheduled_at) == (3, later)
    page = qf.jobs.list_jobs(task_name="later", limit=2, include_total=True, created_after=job.created_at)
    rest = qf.jobs.list_jobs(task_name="later", cursor=page.next_cursor)
    assert [each.id for each in page.jobs + rest.jobs] == batch.job_ids[::-1]
    assert (page.total, page.has_more, rest.has_more) == (3, True, False)
    qf.jobs.cancel_job(batch.job_ids[0])
    assert qf.cancel_jobs(task_name="later") == 2


def tour_worker_and_dead_letters(qf):
    ids = [qf.create_job("remote", queue="tour").id for _ in range(3)]
    paused = qf.pause_queue("tour")
    assert (paused.paused, paused.pending) == (True, 3)
    assert qf.worker.lease_jobs("tour", sdk.LeaseJobsRequest()).jobs == []
    assert qf.resume_queue("tour").paused is False
    good, *bad = qf.worker.lease_jobs("tour", sdk.LeaseJobsRequest(max_jobs=5)).jobs
    assert [lease.job.id for lease in (good, *bad)] == ids
    assert {queue.queue: queue.running for queue in qf.queues()} == {"default": 0, "tour": 3}
    beat = sdk.HeartbeatRequest(lease_token=good.lease_token, extend_secs=60)
    assert qf.worker.heartbeat_job(good.job.id, beat).status == "running"
    qf.worker.complete_job(good.job.id, sdk.CompleteJobRequest(lease_token=good.lease_token, result={"a": 1}))
    assert qf.jobs.get_job(good.job.id).result == {"a": 1}
    for lease in bad:
        failure = sdk.FailJobRequest(lease_token=lease.lease_token, error="no", retryable=False)
        qf.worker.fail_job(lease.job.id, failure)

    newer, older = qf.dlq.list_dead_letters(replayed=False).dead_letters
    assert (older.job_id, older.reason, older.error_message) == (ids[1], "non_retryable", "no")
    replayed = qf.replay_dead_letter(older.id)
    assert replayed.metadata == {"replayed_from_job": ids[1], "replayed_from_dead_letter": older.id}
    assert qf.dlq.get_dead_letter(older.id).replay_job_id == replayed.id
    assert [each.dead_letter_id for each in qf.replay_dead_letters(queue="tour")] == [newer.id]


def tour_workflows(qf):
    flow = (
        wf("tour")
        .step("first", "echo", config=sdk.JobConfig(max_retries=1))
        .step("each", "echo", ["first"], fan_out={"path": "list", "item_key": "n", "max_items": 5})
        .sub_workflow("child", wf("inner").step("only", "log").timeout_secs(5), ["each"])
        .step("wait", "nobody", ["child"], queue="tour", when={"not": {"path": "list.0", "value": 7}})
        .context(list=[1, 2])
        .timeout_secs(600)
    )
    run = qf.create_workflow(flow)
    assert round((run.deadline_at - run.created_at).total_seconds()) == 600
    assert run.steps[2].workflow.steps[0].name == "only"
    qf.workflows.cancel_workflow(run.id)
    event = sdk.WorkflowEvent.from_json(last_event(qf.workflows.stream_workflow_events(run.id)))
    assert (event.status, event.error_message) == ("cancelled", "cancelled by user")
    retried = qf.retry_workflow(run.id)
    assert (retried.status, retried.retry_count, retried.error_message) == ("running", 1, None)
    assert [step.name for step in qf.workflow_steps(run.id)] == ["first", "each", "child", "wait"]
    assert qf.workflows.get_workflow_diagram(run.id).diagram == (
        'graph TD\n    first["first"]\n    each{{"each"}}\n    child[["child"]]\n    wait["wait"]\n'
        "    first --> each\n    each --> child\n    child --> wait\n"
    )
    assert qf.workflows.list_workflows(status="running", order_by="created_at ASC").workflows[0].id == run.id


def tour_cron(qf):
    id = qf.create_cron("yearly", "0 0 1 1 *", "echo", {"a": 1}, queue="tour")
    qf.cron.pause_cron(id)
    cron = qf.cron.get_cron(id)
    assert (cron.enabled, cron.queue_name, cron.payload, cron.next_run_at.month) == (
        False,
        "tour",
        {"a": 1},
        1,
    )
    qf.cron.resume_cron(id)
    assert [(each.id, each.enabled) for each in qf.cron.list_crons().crons] == [(id, True)]
    qf.cron.delete_cron(id)
    with pytest.raises(sdk.exceptions.NotFoundException, match=f"cron schedule not found: {id}"):
        qf.cron.delete_cron(id)


def test_all_37_calls_of_the_sdk_work(server, called):
    qf = QueueFlow(server.url, "tour", WORKER_TOKEN)
    assert (qf.health_api.get_health().status, qf.health_api.get_ready().status) == ("healthy", "ready")
    assert qf.whoami().to_dict() == {"tenant": "tourist", "access": "read_write"}
    assert qf.system.list_tasks().tasks == ["echo", "fail", "log", "sleep"]
    tour_jobs(qf)
    tour_worker_and_dead_letters(qf)
    stats = qf.system.get_stats()
    assert (stats.jobs_created, stats.jobs_completed, stats.jobs_failed, stats.jobs_dead_lettered) == (
        9,
        2,
        2,
        2,
    )
    tour_workflows(qf)
    tour_cron(qf)
    assert called == {name for _, name in sdk_calls()}
    assert len(called) == 37


def test_its_worker_runs_what_its_builder_built(qf, called):
    tries = []

    def flaky(job):
        tries.append(job.retry_count)
        if len(tries) == 1:
            raise RuntimeError("not yet")
        return {"items": [1, 2, 3], "seen": job.payload["_context"]}

    def refuse(job):
        raise NonRetryableError("bounced")

    handlers = {
        "flaky": flaky,
        "refuse": refuse,
        "double": lambda job: {"n": job.payload["item"] * 2, "at": job.payload["_index"]},
        "total": lambda job: {
            "sum": sum(r["n"] for r in job.payload["_context"]["_parent"]["each"]["results"])
        },
    }
    flow = (
        wf("built")
        .step("load", "flaky", queue="py", config=sdk.JobConfig(retry_delay_secs=0))
        .step("each", "double", ["load"], queue="py", fan_out={"path": "load.items"})
        .step(
            "never", "double", ["load"], queue="py", when={"path": "load.items", "op": "contains", "value": 9}
        )
        .sub_workflow("child", wf("inner").step("total", "total", queue="py"), ["each", "never"])
        .step("mail", "refuse", ["child"], queue="py", on_failure="skip")
        .context(source="web")
    )
    with working(qf, "py", handlers):
        run = qf.wait_for_workflow(qf.create_workflow(flow).id, interval=0.02)

    assert (run.status, tries) == ("partially_failed", [0, 1])
    assert run.context["load"]["seen"] == {"source": "web"}
    assert run.context["each"] == {"results": [{"n": 2, "at": 0}, {"n": 4, "at": 1}, {"n": 6, "at": 2}]}
    assert run.context["child"] == {"total": {"sum": 12}}
    load, each, never, child, mail = qf.workflow_steps(run.id)
    assert qf.jobs.get_job(load.job_id).error_message == "not yet"
    assert each.fan_out.to_dict() == {"total": 3, "completed": 3, "failed": 0}
    assert (never.status, never.error, mail.status) == ("skipped", "condition not met", "skipped")
    assert qf.workflows.get_workflow(child.child_workflow_id).parent_step_name == "child"


def test_the_documented_curl_command_starts_an_order(server, qf, tmp_path):
    (tmp_path / "order.json").write_text(ORDER)
    command = CURL.replace("8000", str(server.port)).replace("<tenant-token>", API_KEY)
    printed = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, check=True).stdout
    (id,) = json.loads(printed).values()
    tasks = [step["task_name"] for step in json.loads(ORDER)["steps"]]
    with working(qf, "default", dict.fromkeys(tasks, lambda job: {"saw": sorted(job.payload["_context"])})):
        run = qf.wait_for_workflow(id, interval=0.02)
    assert (run.status, run.metadata) == ("completed", {"app": "shop"})
    assert run.context["reserve"] == {"saw": ["charge", "fraud", "source", "validate"]}


def test_the_builtin_tasks_behave_as_queueflows(qf):
    def run(task, **payload):
        return qf.wait_for_job(qf.create_job(task, payload, max_retries=0).id, interval=0.01)

    assert run("log", a=1).result == {}
    assert run("sleep", duration=-3).result == {"slept_for": 0.0}
    assert "intentional failure" in run("fail").error_message
    permanent = run("fail", message="gone", permanent=True)
    (letter, retryable) = qf.dlq.list_dead_letters(task_name="fail").dead_letters
    assert (letter.job_id, letter.reason) == (permanent.id, "non_retryable")
    assert retryable.reason == "max_attempts_exceeded"
    flow = qf.create_workflow(wf("echoes").step("a", "echo").context(x=1))
    assert qf.wait_for_workflow(flow.id, interval=0.01).context["a"] == {"_context": {"x": 1}, "echoed": True}


@pytest.mark.parametrize(
    ("token", "task", "status"), [("wrong", "echo", 401), ("reader", "echo", 403), (API_KEY, " ", 400)]
)
def test_the_sdk_reads_our_errors(server, token, task, status):
    with pytest.raises(ApiException) as raised:
        QueueFlow(server.url, token).create_job(task)
    assert raised.value.status == status
    assert sdk.ErrorBody.from_json(raised.value.body).timestamp.tzinfo is not None
