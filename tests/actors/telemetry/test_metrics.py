import threading
from http.client import HTTPConnection
from urllib.parse import urlsplit

import anyio
from callboard import App, Engine, NonRetryable, Workflow, blocking, metrics
from callboard.actors.telemetry.activity import MOST_QUEUES
from callboard.metrics import EngineCollector
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.serving import API_KEY, CREDENTIALS

app = App()


@app.task
async def fine():
    pass


@app.task
async def broken():
    raise NonRetryable("no")


def scraper(engine):
    registry = CollectorRegistry()
    registry.register(EngineCollector(engine))
    return lambda: parse(generate_latest(registry).decode())


def times_commits(engine):
    return engine._leader.hub.journal.on_commit is not None


def parse(text):
    return {
        (sample.name.removeprefix("callboard_"), *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


async def test_the_numbers_are_those_of_the_work_done():
    engine, odd = Engine(":memory:", app), 'a"b\\'
    scrape = scraper(engine)
    assert scrape()["store_up",] == 0
    async with engine:
        assert not times_commits(engine)
        scrape()
        await (await engine.submit(Workflow("w").step("a", fine).step("b", broken, after="a"))).wait()
        await engine.pause_queue(odd)
        await engine.enqueue_many(fine, [{}, {}], queue=odd)
        await engine.enqueue(fine, queue=odd, delay=600)
        found = await anyio.to_thread.run_sync(scrape)
    expected = {
        ("leader",): 1,
        ("store_up",): 1,
        ("workers",): 1,
        ("queue_pending_jobs", odd): 2,
        ("queue_scheduled_jobs", odd): 1,
        ("queue_running_jobs", odd): 0,
        ("queue_paused", odd): 1,
        ("queue_paused", "default"): 0,
        ("job_outcomes_total", "completed", "default"): 1,
        ("job_outcomes_total", "default", "failed"): 1,
        ("run_outcomes_total", "failed"): 1,
        ("run_outcomes_total", "completed"): 0,
        ("handler_duration_seconds_bucket", "300.0", "default"): 2,
        ("job_queue_wait_seconds_count", "default"): 2,
    }
    assert {key: found[key] for key in expected} == expected
    assert found["queue_oldest_pending_age_seconds", odd] > 0
    assert found["commit_duration_seconds_count",] >= 5


async def test_queues_past_the_bound_share_a_label_and_tenants_are_added_up():
    async with Engine(":memory:") as engine:
        for number in range(MOST_QUEUES + 5):
            await engine.enqueue("t", queue=f"q{number}")
        await engine.host.service("acme").set_queue_paused("q0", True)
        found = scraper(engine)()
    pending = {key[1]: value for key, value in found.items() if key[0] == "queue_pending_jobs"}
    assert (len(pending), pending["(other)"], found["queue_paused", "q0"]) == (MOST_QUEUES + 1, 5, 1)


async def test_a_follower_reports_only_on_itself_until_it_leads(tmp_path):
    async with Engine(tmp_path / "a.db") as first, Engine(tmp_path / "a.db") as second:
        scrape = scraper(second)
        await second.enqueue("t")
        found = scrape()
        assert (found["leader",], found["store_up",]) == (0, 1)
        assert not [key for key in found if key[0].startswith(("queue", "run", "job"))]
        await first.close()
        while not scrape()["commit_duration_seconds_count",]:
            await second.enqueue("t", queue="later")
        assert (scrape()["leader",], scrape()["queue_pending_jobs", "default"]) == (1, 1)


def test_a_blocked_loop_is_reported_and_its_lag_counted(monkeypatch):
    blocker, blocked, free = App(), threading.Event(), threading.Event()

    @blocker.task
    async def block():
        blocked.set()
        free.wait()

    with blocking.Engine(":memory:", blocker) as engine:
        scrape = scraper(engine)
        assert scrape()["loop_up",] == 1
        job = engine.enqueue(block, delay=0.05)
        blocked.wait()
        with monkeypatch.context() as patch:
            patch.setattr(metrics, "_SCRAPE_TIMEOUT", 0.3)
            found = scrape()
        free.set()
        job.wait()
        assert (found["loop_up",], found["leader",]) == (0, 1)
        assert scrape()["loop_lag_seconds_sum",] > 0.15


def get(url, **headers):
    connection = HTTPConnection(urlsplit(url).netloc)
    try:
        connection.request("GET", "/metrics", headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()
    finally:
        connection.close()


def metrics_url(server):
    return next((line.split()[1] for line in server.output if line.startswith("Metrics: ")), None)


def test_serve_keeps_metrics_from_tenants_and_other_sites(serve):
    server = serve(*CREDENTIALS, "--metrics-port", 0)
    url = metrics_url(server)
    server.call("POST", "/api/v1/jobs", {"task_name": "t"})
    assert url.startswith("http://127.0.0.1:")
    assert parse(get(url)[1])["queue_pending_jobs", "default"] == 1
    assert get(url, Host="rebound.example")[0] == 403
    assert get(server.url, Authorization=f"Bearer {API_KEY}")[0] == 404
    assert server.stop() == 0

    url = metrics_url(serve(*CREDENTIALS, "--metrics-port", 0, "--metrics-token", "scraper"))
    statuses = [get(url, Authorization=f"Bearer {token}")[0] for token in ("", API_KEY, "scraper")]
    assert statuses == [401, 401, 200]
