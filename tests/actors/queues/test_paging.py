"""Waiting jobs that are only on disk."""

import asyncio
from random import Random

import pytest
from callboard import App, Conflict, Engine, NotFound, Workflow
from callboard.actors.contract.requests import JobFilter, NewJob
from callboard.actors.paging import overflow, pager
from callboard.actors.queues import backlog
from callboard.actors.service import workers
from callboard.persistence.records import reader
from callboard.persistence.schema import JOBS
from callboard.persistence.store import Query, StoreUnavailable
from callboard.testing import TestEngine
from callboard.workflow.rules import machine

from tests.actors.leader_rig import START, leader_rig, payloads, spin


def make_memory_tiny(monkeypatch, jobs=4, page=3):
    monkeypatch.setattr(overflow, "WAITING_BYTES", jobs * 1000)
    monkeypatch.setattr(overflow, "SHORT_LANE", 1)
    monkeypatch.setattr(overflow, "PAGE_BYTES", page * 1000)
    monkeypatch.setattr(overflow, "BUSY_KEY", 5)
    monkeypatch.setattr(overflow, "MOST_PRIORITIES", 2)
    monkeypatch.setattr(overflow, "MOST_PASSED_OVER", 3)
    monkeypatch.setattr(backlog, "BLOCKED_KEPT", 1)
    monkeypatch.setattr(pager, "PAGE_ROWS", page + 1)


@pytest.fixture
def tiny(monkeypatch):
    make_memory_tiny(monkeypatch)


def numbered(count, **same):
    return [{"n": n, **same} for n in range(count)]


async def claim_one(rig, **options):
    """It does not wait, so every test here also shows that a read never makes a claim come back empty."""
    claimed = await rig.claim(1, lease=10_000, **options)
    await rig.settle()
    return claimed


async def drain(rig, **options):
    order = []
    while claimed := await claim_one(rig, **options):
        order += claimed
        await rig.report(claimed)
    return order


async def depths(service):
    return [(each.name, each.pending, each.scheduled, each.running) for each in await service.list_queues()]


async def play(seed, priorities):
    """What is claimed, and the queue's depth, through a random history. It makes no use of the jobs' ids."""
    random, seen, ids, running = Random(seed), [], [], []
    async with leader_rig() as rig:
        shared = rig.app.limit("shared", concurrent=3)
        rig.declare("free")
        rig.declare("keyed", rig.app.limit("key", concurrent=1, key="key"), shared)
        rig.declare("slow", rig.app.limit("rate", rate=(2, 20), key="key"))
        rig.declare("single", shared)
        await rig.start()

        async def note(claimed):
            running.extend(claimed)
            seen.append(payloads(claimed))

        for _ in range(70):
            service, choice = rig.leader.service(), random.random()
            rig.hub.journal.checkpoint_rows = 3
            if choice < 0.22:
                jobs = [
                    NewJob(
                        random.choice(["free", "free", "keyed", "keyed", "slow", "single"]),
                        f'{{"n":{len(ids) + n},"key":{random.choice([0, 0, 0, 1, 2])}}}',
                        options=(
                            ("priority", random.choice(priorities)),
                            ("retry_delay", 7),
                            ("jitter", 0),
                        ),
                        run_at=rig.clock.now() + random.choice([0, 0, 0, -50, 2, 9, 40]),
                    )
                    for n in range(random.randint(1, 14))
                ]
                ids += await service.enqueue(jobs)
            elif choice < 0.5:
                tasks = random.choice([None, None, ["free", "slow"], ["keyed"]])
                for _ in range(random.randint(1, 5)):
                    await note(await claim_one(rig, tasks=tasks))
            elif choice < 0.7:
                for _ in range(min(len(running), 4)):
                    ending = random.choice(["completed", "completed", "failed", "released"])
                    await rig.report([running.pop(random.randrange(len(running)))], ending)
            elif choice < 0.8 and ids:
                id = random.choice(ids)
                seen.append((await service.get_job(id)).state)
                try:
                    await service.cancel_job(id)
                except Conflict:
                    seen.append("had ended")
            elif choice < 0.93:
                await rig.advance(random.choice([1, 3, 8]))
            else:
                await rig.start()
            await rig.settle()
            queues = await rig.leader.service().list_queues()
            seen.append([(each.pending, each.scheduled, each.running) for each in queues])
            if len(set(priorities)) <= 2:
                seen.append([each.oldest_pending_at for each in queues])
        await rig.report(running)
        for _ in range(3):
            await rig.advance(50)
            seen.append(payloads(await drain(rig)))
        return seen


@pytest.mark.parametrize("seed", range(6))
async def test_paging_changes_neither_the_order_of_claims_nor_any_count(seed, monkeypatch):
    priorities = [0, 0, 0, 1, -(2**31), 2**31 - 1, -3] if seed % 2 else [0, 0, 0, 1]
    in_memory = await play(seed, priorities)
    make_memory_tiny(monkeypatch, jobs=seed % 5, page=1 + seed % 3)
    assert await play(seed, priorities) == in_memory


@pytest.mark.parametrize("delay", [0, 3600])
async def test_memory_holds_only_the_head_and_a_new_leader_reads_no_more(rig, tiny, delay):
    engine = await rig.start()
    await engine.enqueue_many("t", numbered(60), delay=delay)
    await rig.evict()
    assert len(rig.hub.jobs) < 12
    engine = await rig.start()
    assert len(rig.hub.jobs) < 12
    assert await depths(engine) == [("default", 0, 60, 0) if delay else ("default", 60, 0, 0)]
    await rig.advance(delay)
    assert await depths(engine) == [("default", 60, 0, 0)]
    assert len(rig.hub.jobs) < 12
    assert payloads(await drain(rig)) == list(range(60))
    await rig.evict()
    memory = rig.hub.pager._memory
    assert (len(rig.hub.jobs), memory.free, memory.loaded, memory.stretches) == (0, 4000, 0, {})


async def test_heavy_jobs_are_bounded_by_their_size(rig, monkeypatch):
    make_memory_tiny(monkeypatch, jobs=20, page=20)
    await (await rig.start()).enqueue_many("t", numbered(40, text="x" * 10_000))
    await rig.evict()
    assert len(rig.hub.jobs) <= 6


async def test_very_many_priorities_share_a_stretch(rig, tiny):
    await rig.start()
    jobs = [NewJob("t", f'{{"n":{n}}}', options=(("priority", n),), delay=n % 2 * 60) for n in range(60)]
    await rig.leader.service().enqueue(jobs)
    await rig.evict()
    assert len(rig.hub.jobs) < 15
    await rig.advance(60)
    assert payloads(await drain(rig)) == list(range(60))[::-1]


async def test_a_failed_read_is_repeated_and_a_damaged_job_is_passed_over(rig, tiny, monkeypatch, caplog):
    monkeypatch.setattr(pager, "_RETRY_DELAY", 0)
    jobs = await (await rig.start()).enqueue_many("t", numbered(30))
    await rig.evict()
    outages = [StoreUnavailable("the disk is away")] * 2

    async def select(query):
        if outages:
            raise outages.pop()
        rows = await rig.store.real.select(query)
        return [[*row[:-1], []] if row[0] == jobs[20].id and not query.columns else row for row in rows]

    rig.store.select = select
    assert payloads(await drain(rig)) == [n for n in range(30) if n != 20]
    assert caplog.text.count("Cannot read waiting jobs, and will keep trying: the disk is away") == 1
    assert f"Job {jobs[20].id} is passed over: the store is damaged" in caplog.text


async def test_a_job_on_disk_can_be_read_awaited_and_cancelled(rig, tiny):
    engine = await rig.start()
    jobs = await engine.enqueue_many("t", numbered(40))
    await rig.evict()
    assert not any(job.id in rig.hub.jobs for job in jobs[20:])
    assert "no worker serves" in (await jobs[39].get()).waiting_for
    service = rig.leader.service()
    last = asyncio.ensure_future(service.wait_job(jobs[39].id, None))
    await jobs[38].cancel()
    with pytest.raises(Conflict, match=r"already ended \(cancelled\)"):
        await jobs[38].cancel()
    assert await service.cancel_jobs(JobFilter(limit=30)) == 30
    assert payloads(await drain(rig)) == [*range(30, 38), 39]
    assert (await last).state == "completed"


async def test_a_read_holds_up_no_other_queue_or_tenant(rig, tiny, monkeypatch):
    monkeypatch.setattr(workers, "LONGEST_SEARCH", 0)
    engine = await rig.start()
    await engine.enqueue_many("t", numbered(40))
    await rig.evict()
    rig.store.after_select.shut()
    head = []
    while claimed := await rig.claim(100):
        head += claimed
    await rig.store.after_select.entered()
    await engine.enqueue("t", {"n": "queue"}, queue="other")
    await rig.leader.service("small").enqueue([NewJob("t", '{"n":"tenant"}')])
    assert sorted(payloads(await rig.claim())) == ["queue", "tenant"]
    rig.store.after_select.open()
    assert payloads(head + await drain(rig)) == list(range(40))


async def test_a_busy_key_stays_on_disk_while_a_later_key_is_served(rig, tiny):
    rig.declare("t", rig.app.limit("one", concurrent=1, key="key"))
    engine = await rig.start()
    await engine.enqueue_many("t", [*numbered(200, key="busy"), {"n": "late", "key": "idle"}])
    await rig.evict()
    await rig.start()
    assert payloads([*await claim_one(rig), *await claim_one(rig), *await claim_one(rig)]) == [0, "late"]
    assert len(rig.hub.jobs) < 25


async def test_jobs_placed_under_one_key_follow_a_limit_that_now_has_another(rig, tiny):
    rig.declare("t", rig.app.limit("one", concurrent=1, key="a"))
    engine = await rig.start()
    await engine.enqueue_many("t", [{"n": n, "a": 0, "b": n // 39} for n in range(40)])
    await rig.evict()
    rig.app = App()
    rig.declare("t", rig.app.limit("one", concurrent=1, key="b"))
    await rig.start()
    assert payloads([*await claim_one(rig), *await claim_one(rig), *await claim_one(rig)]) == [0, 39]


async def test_jobs_with_no_place_are_paged_out_by_the_next_leader_and_keep_their_order(rig, monkeypatch):
    engine = await rig.start()
    await engine.enqueue_many("t", numbered(50))
    await engine.enqueue("t", {"n": "urgent"}, priority=1)
    make_memory_tiny(monkeypatch)
    monkeypatch.setattr(reader, "_PAGE_ROWS", 5)
    engine = await rig.start()
    await rig.evict()
    assert len(rig.hub.jobs) < 15
    assert await depths(engine) == [("default", 51, 0, 0)]
    assert payloads(await drain(rig)) == ["urgent", *range(50)]


async def test_retries_on_disk_follow_a_clock_that_was_wrong(rig, tiny):
    await (await rig.start()).enqueue_many("t", numbered(20), retry_delay=60, jitter=0)
    await rig.advance(10**6)
    while claimed := await claim_one(rig):
        await rig.report(claimed, "failed")
    await rig.evict()
    rig.clock.time = START
    await rig.start()
    await rig.advance(59)
    assert await claim_one(rig) == []
    await rig.advance(1)
    assert payloads(await drain(rig)) == list(range(20))


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
async def test_an_engine_runs_each_job_once_and_in_order_while_more_arrive(store, tiny, tmp_path, request):
    location = request.getfixturevalue("postgres_url") if store == "postgres" else tmp_path / "store.db"
    app, ran = App(), {0: [], 1: []}

    @app.task(limits=[app.limit("one", concurrent=1, key="key")])
    async def note(n: int, key: int):
        ran[key].append(n)

    async with Engine(location, app, concurrency=0) as engine:
        await engine.enqueue_many(note, [{"n": n, "key": n % 2} for n in range(40)])
    async with Engine(location, app) as engine:
        jobs = [await engine.enqueue(note, {"n": n, "key": n % 2}) for n in range(40, 60)]
        await asyncio.gather(*(job.wait() for job in jobs))
    assert ran == {key: list(range(key, 60, 2)) for key in ran}


async def test_a_virtual_clock_reaches_each_delayed_job_at_its_time(tiny):
    app, ran = App(), []

    @app.task
    async def note(n: int):
        ran.append((n, (engine.now() - began).total_seconds()))

    async with TestEngine(app) as engine:
        began = engine.now()
        for n in range(20):
            await engine.enqueue(note, {"n": n}, delay=100 * (20 - n))
        await engine.advance(5000)
    assert ran == [(n, 100 * (20 - n)) for n in reversed(range(20))]


# The jobs of runs

CHAIN = Workflow("chain").step("a", "t", retry_delay=100, jitter=0).step("b", "t", after="a")
FAN = Workflow("fan").fan_out("each", "t", items_from="items")


async def submit_in_turn(rig, count):
    runs = []
    for n in range(count):
        runs.append((await rig.engine.submit(CHAIN, {"n": n})).id)
        await rig.advance(0.01)
    return runs


@pytest.mark.parametrize("fail_first", [False, True])
async def test_runs_leave_memory_with_their_jobs_and_finish_in_order(rig, tiny, fail_first):
    await rig.start()
    runs = await submit_in_turn(rig, 20)
    if fail_first:
        failed = []
        while claimed := await claim_one(rig):
            failed += claimed
        for each in reversed(failed):
            await rig.report([each], "failed")
            await rig.advance(0.01)
    for _ in ("the jobs", "then their runs"):
        await rig.evict()
    assert len(rig.hub.runs) < 6
    await rig.start()
    assert len(rig.hub.runs) < 6
    await rig.advance(100)
    claimed = await drain(rig)
    assert [(each.run_id, each.step) for each in claimed] == [(id, step) for id in runs for step in "ab"]
    assert [each.context.get("n") for each in claimed[::2]] == [str(n) for n in range(20)]
    assert (await rig.engine.stats()).runs == {"completed": 20}


async def test_a_run_whose_job_is_on_disk_can_be_paused_and_cancelled(rig, tiny):
    await rig.start()
    runs = await submit_in_turn(rig, 12)
    await rig.evict()
    service = rig.leader.service()
    paused, cancelled, failed = (rig.engine.run(id) for id in runs[-3:])
    await paused.pause()
    await cancelled.cancel()
    (job,) = (await service.list_jobs(JobFilter(run_id=failed.id))).items
    await service.cancel_job(job.id)
    await rig.evict()
    assert {each.run_id for each in await drain(rig)} == set(runs[:-3])
    await paused.resume()
    assert [each.step for each in await drain(rig)] == ["a", "b"]
    assert [(await run.get()).state for run in (paused, cancelled, failed)] == [
        "completed",
        "cancelled",
        "failed",
    ]


@pytest.mark.parametrize("crash", [False, True])
async def test_cancelling_a_fan_out_reaches_its_items_on_disk(rig, tiny, crash):
    run = await (await rig.start()).submit(FAN, {"items": list(range(40))})
    await rig.evict()
    assert len(rig.hub.jobs) < 12
    if crash:
        rig.hub.pager._reader = StuckReader()
    await run.cancel()
    if crash:
        await rig.start()
    assert await drain(rig) == []
    assert (await rig.engine.run(run.id).get()).state == "cancelled"
    assert (await rig.engine.stats()).jobs == {"cancelled": 40}


class StuckReader:
    async def records(self, _):
        await asyncio.Event().wait()

    select = records


@pytest.mark.parametrize("crash", [False, True])
async def test_a_paused_runs_jobs_stay_on_disk_until_it_resumes(rig, tiny, crash):
    run = await (await rig.start()).submit(FAN, {"items": list(range(30))})
    await run.pause()
    await rig.engine.enqueue("t", {"_index": "later"})
    assert payloads(await drain(rig), "_index") == ["later"]
    await rig.evict()
    assert len(rig.hub.jobs) < 6
    assert await depths(await rig.start()) == [("default", 30, 0, 0)]
    assert len(rig.hub.jobs) < 6
    if crash:
        rig.hub.pager._reader = StuckReader()
    await rig.engine.run(run.id).resume()
    await (rig.start() if crash else rig.settle())
    assert payloads(await drain(rig), "_index") == list(range(30))
    await rig.evict()
    assert not rig.hub.pager._memory.stretches


async def test_a_job_read_back_for_a_resume_does_not_start_after_a_cancel(rig, tiny):
    run = await (await rig.start()).submit(FAN, {"items": list(range(30))})
    await run.pause()
    assert await drain(rig) == []
    await rig.evict()
    rig.store.after_select.shut()
    await run.resume()
    await rig.store.after_select.entered()
    await run.cancel()
    claim = asyncio.ensure_future(rig.claim(wait=60))
    await spin()
    rig.store.after_select.open()
    await rig.settle()
    rig.hub.dispatcher.release_claims()
    assert await claim == []
    assert (await rig.engine.stats()).jobs == {"cancelled": 30}


async def test_a_replay_does_not_bring_back_a_letter_that_is_being_deleted(rig):
    engine = await rig.start()
    job = await engine.enqueue("t")
    await rig.report(await rig.claim(), "refused")
    (letter,) = (await engine.list_dead_letters()).items
    await rig.evict()
    rig.store.before_commit.shut()
    page = Query(JOBS, columns=["id", "ended_at"])
    deletion = asyncio.ensure_future(rig.hub.pruner.jobs(page, rig.clock.now()))
    await rig.store.before_commit.entered()
    replay = asyncio.ensure_future(rig.leader.service().replay_dead_letter(letter.id))
    for _ in range(5):
        await spin()
    rig.store.before_commit.open()
    assert (await deletion)[0][0] == job.id
    with pytest.raises(NotFound):
        await replay
    assert (await engine.list_dead_letters()).items == []
    assert (await engine.stats()).dead_letters == 0


@pytest.mark.parametrize("retried", [False, True])
async def test_an_aborted_runs_jobs_on_disk_never_start_after_a_crash(rig, tiny, monkeypatch, retried):
    await (await rig.start()).enqueue_many("t", [{"_index": -1}] * 20)
    await rig.advance(1)
    run = await rig.engine.submit(FAN, {"items": list(range(30))})
    job = (await rig.engine.list_jobs(run_id=run.id)).items[0]
    await rig.evict()
    with monkeypatch.context() as patch:
        patch.setattr(machine, "_item_job_changed", lambda *_: 1 / 0)
        patch.setattr(rig.hub.pager, "_act_on_some", lambda *_: asyncio.Event().wait())
        await rig.engine.job(job.id).cancel()
        await spin()
    assert (await run.get()).state == "failed"
    engine = await rig.start()
    assert (await engine.stats()).jobs["pending"] > 40
    if retried:
        await engine.run(run.id).retry()
    assert payloads(await drain(rig), "_index") == [-1] * 20 + (list(range(30)) if retried else [])
    assert (await engine.stats()).jobs == {"cancelled": 30, "completed": 50 if retried else 20}
