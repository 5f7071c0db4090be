import asyncio

import pytest
from callboard import App, Engine, InvalidInput, NonRetryable, NotFound, Workflow
from callboard.actors.contract.requests import NewJob
from callboard.actors.leader import pruner
from callboard.persistence.open import open_store
from callboard.persistence.schema import CACHE, DEFINITIONS, JOBS, RUN_FACTS, RUNS, SETTINGS
from callboard.persistence.store import Query

from tests.actors.leader.calendar_rig import DAY, HOUR, MINUTE, calendar_rig

pytestmark = pytest.mark.anyio

app = App()
PAST = DAY + 5 * MINUTE


@app.task(limits=[app.limit("rated", rate=(1000, 60))])
async def rated():
    return 1


@app.task
async def fine(*_):
    return "x" * 200


@app.task(max_retries=1)
async def broken(*_):
    raise ValueError("no")


@app.task
async def refused():
    raise NonRetryable("no")


CHILD = Workflow("child").step("a", fine).sub_workflow("b", Workflow("grandchild").step("c", fine))
FAMILY = Workflow("family").fan_out("each", CHILD, items_from="items").step("last", refused, after="each")
EVERYTHING = (
    Workflow("everything")
    .step("cached", fine, cache=True)
    .step("brief", rated, cache=HOUR)
    .step("undone", fine, compensate=fine)
    .fan_out("items_", fine, items_from="items")
    .sub_workflow("family", FAMILY, payload={"items": [1, 2]}, on_failure="continue")
    .gate("gate", timeout=5, on_timeout="approve")
    .sleep("nap", 1, after="gate")
    .step("end", broken, after="nap")
)
ITEMS = {"items": [1, 2, 3]}


@pytest.fixture
async def rig():
    async with calendar_rig() as rig:
        yield rig


async def work(rig):
    """The row counts, but for the settings."""
    await rig.hub.journal.checkpointed()
    return {name: count for name, count in (await rig.counts()).items() if name != "settings"}


async def use_everything(rig):
    engine = rig.engine
    await engine.create_schedule("s", "*/20 * * * * *", CHILD)
    run = await engine.submit(EVERYTHING, ITEMS, idempotency_key="run")
    await engine.enqueue(broken, idempotency_key="job")
    await engine.enqueue_many(rated, [{}, {}], idempotency_key="batch")
    await engine.host.service(call_id="call").enqueue([NewJob("fine")])
    await (await engine.enqueue("nobody's")).cancel()
    await rig.advance(20)
    await engine.replay_dead_letter(1)
    await run.retry()
    await rig.advance(20)
    assert (await run.get()).state == "compensated"


@pytest.mark.parametrize("location", ["sqlite", "postgres"])
async def test_every_table_returns_to_its_baseline(location, tmp_path, request):
    where = tmp_path / "store.db" if location == "sqlite" else request.getfixturevalue("postgres_url")
    async with calendar_rig(await open_store(where)) as rig:
        engine = await rig.start(app, retention=DAY)
        await use_everything(rig)
        assert len(await work(rig)) == 10
        await engine.delete_schedule("s")
        await rig.advance(DAY - HOUR)
        assert (await engine.stats()).runs["compensated"] == 1
        await rig.advance(2 * HOUR)
        assert await work(rig) == {}
        await rig.start(app, retention=DAY)
        assert await rig.counts() == {"settings": len(app.tasks) + 2}  # And a counter, and the release.
        kinds = [row[1][1] for row in await rig.store.select(Query(SETTINGS))]
        assert (kinds.count("task"), kinds.count("release")) == (len(app.tasks), 1)


async def test_without_a_period_only_expired_rows_go(rig):
    engine = await rig.start(app)
    await use_everything(rig)
    await engine.pause_schedule("s")
    before = await work(rig)
    await rig.advance(1000 * DAY)
    del before["rate_starts"]
    assert await work(rig) == before | {"cache": 1, "receipts": before["receipts"] - 1}


@pytest.mark.parametrize("retention", [None, DAY])
async def test_an_engine_with_nothing_due_reads_and_writes_nothing(rig, retention):
    engine = await rig.start(app, retention=retention)
    await engine.submit(Workflow("w").step("a", fine, cache=HOUR).gate("wait", after="a"))
    await rig.advance(2 * DAY)
    before = (rig.store.reads, len(rig.store.commits))
    await rig.advance(1000 * DAY)
    assert (rig.store.reads, len(rig.store.commits)) == before


async def test_a_live_run_keeps_its_finished_jobs_and_children_and_age_counts_from_the_end(rig):
    engine = await rig.start(app, retention=DAY)
    workflow = Workflow("w").sub_workflow("child", CHILD).step("bad", broken, on_failure="continue").gate("g")
    run = await engine.submit(workflow, idempotency_key="key")
    await rig.advance(MINUTE)
    before = await work(rig)
    engine = await rig.start(app, retention=DAY, downtime=9 * DAY)
    await engine.run(run.id).approve("g")
    await rig.advance(DAY - 1)
    assert await work(rig) == before | {"run_facts": before["run_facts"] + 1}
    await rig.advance(2 * MINUTE)
    assert await work(rig) == {}
    assert (await engine.submit(workflow, idempotency_key="key")).id != run.id


async def test_a_batchs_key_lasts_as_long_as_any_of_its_jobs(rig):
    engine = await rig.start(retention=DAY)
    first, last = await engine.enqueue_many("t", [{}, {}], idempotency_key="key")
    await last.cancel()
    await rig.advance(PAST)
    assert await work(rig) == {"jobs": 1, "receipts": 1}
    assert (await engine.enqueue_many("t", [{}, {}], idempotency_key="key"))[0].id == first.id
    await first.cancel()
    await rig.advance(PAST)
    assert await work(rig) == {}


async def test_a_queue_is_forgotten_only_if_it_is_old_empty_and_not_paused(rig):
    engine = await rig.start(retention=DAY)
    await engine.pause_queue("paused")
    await engine.enqueue("t", queue="busy")
    await (await engine.enqueue("t", queue="idle")).cancel()
    await rig.advance(PAST)
    engine = await rig.start(retention=DAY)
    assert [queue.name for queue in await engine.list_queues()] == ["busy", "paused"]


async def test_a_crash_at_any_commit_leaves_a_run_whole_or_gone_and_the_rest_is_cleared_later(monkeypatch):
    monkeypatch.setattr(pruner, "_SMALLEST_SLICE", 4)
    monkeypatch.setattr(pruner, "_LARGEST_SLICE", 4)
    monkeypatch.setattr(pruner, "_IDS_PER_READ", 5)
    for stored_commits in range(100):
        async with calendar_rig() as rig:
            engine = await rig.start(app, retention=DAY)
            await engine.submit(FAMILY, ITEMS)
            await rig.advance(HOUR)
            whole, runs = await work(rig), (await engine.list_runs()).items
            rig.store.commits_left = stored_commits
            await rig.advance(DAY)
            if not rig.hub.journal.stopped:
                break
            await rig.crash()
            options = {"retention": 100 * DAY} if stored_commits % 2 else {}
            engine = await rig.start(app, **options)
            left = await work(rig)
            left.pop("definitions", None)
            del whole["definitions"]
            assert left == ({} if stored_commits else whole)
            for run in runs if stored_commits else ():
                with pytest.raises(NotFound):
                    await engine.run(run.id).get()
    assert 8 < stored_commits < 99
    assert max(len(each.where[0][2]) for each in deletions(rig) if each.where[0][1] == "in") == 4


def deletions(rig):
    return [query for batch in rig.store.commits for query in getattr(batch.content, "deletions", ())]


async def races(prepare, act, table):
    """Runs `act` beside a sweep: started at each of the sweep's reads and commits in turn, and held after
    each of its own reads until the sweep can go no further. Yields the rig, and the result or NotFound."""
    for start_at in range(1000):
        for held_read in range(1000):
            async with calendar_rig() as rig:
                await rig.start(app, retention=DAY)
                subject = await prepare(rig)
                await rig.advance(DAY - 30)
                race = Race(
                    rig, lambda rig=rig, subject=subject: act(rig, subject), table, start_at, held_read
                )
                await rig.advance(2 * MINUTE)
                if race.caller is None:
                    return
                (result,) = await asyncio.gather(race.caller, return_exceptions=True)
                rig.store.after_select = rig.store.before_commit = None
                yield rig, subject, result
                if isinstance(result, NotFound) and not race.reads:
                    return  # It began too late to find anything, and so would any later one.
            if race.reads <= held_read:
                break


class Race:
    def __init__(self, rig, act, table, start_at, held_read):
        self.caller, self.reads = None, 0
        self._act, self._table, self._start_at, self._held_read = act, table, start_at, held_read
        self._counting = False
        rig.store.after_select, rig.store.before_commit = self._read, self._step

    async def _step(self, _):
        if self._counting and self.caller is None:
            self._start_at -= 1
            if self._start_at < 0:
                self.caller = asyncio.create_task(self._act())
                await turns(30)

    async def _read(self, query):
        self._counting |= query.table is self._table
        await self._step(query)
        if asyncio.current_task() is self.caller:
            self.reads += 1
            await turns(100 if self.reads == self._held_read + 1 else 0)


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def failed_family(rig):
    run = await rig.engine.submit(FAMILY, {"items": [1]})
    await rig.settle()
    return run, await run.history()


async def test_a_retry_beside_a_sweep_wins_whole_or_is_not_found():
    outcomes = set()
    async for rig, (run, history), result in races(
        failed_family, lambda _, subject: subject[0].retry(), RUNS
    ):
        outcomes.add(type(result))
        engine = await rig.start(app, retention=DAY)
        if result is None:
            assert (await engine.run(run.id).history())[: len(history)] == history
            counts = await work(rig)
            assert (counts["runs"], counts["jobs"], counts["definitions"]) == (3, 4, 3)
        else:
            assert await work(rig) == {}
    assert outcomes == {type(None), NotFound}


async def test_a_history_read_beside_a_sweep_is_whole_or_not_found():
    outcomes = set()
    async for _, (_, history), result in races(failed_family, lambda _, subject: subject[0].history(), RUNS):
        assert isinstance(result, NotFound) or result == history
        outcomes.add(type(result))
    assert outcomes == {list, NotFound}


async def test_a_job_listed_beside_a_sweep_has_all_its_attempts_or_is_left_out():
    async def prepare(rig):
        await rig.engine.enqueue(refused)

    outcomes = set()
    async for _, _, page in races(prepare, lambda rig, _: rig.engine.list_jobs(), JOBS):
        outcomes.add(tuple(len(job.attempts) for job in page.items))
    assert outcomes == {(1,), ()}


@pytest.mark.parametrize("call", ["get", "cancel", "retry", "history"])
async def test_a_run_that_a_successor_deletes_in_the_middle_of_a_read_is_not_found(rig, call):
    await rig.start(app)
    run, _ = await failed_family(rig)
    await rig.advance(MINUTE)
    engine = await rig.start(app)

    async def delete_once_its_row_is_read(query):
        if query.table is RUNS:
            rig.store.real._writer.connection.execute("DELETE FROM runs; DELETE FROM run_facts")

    rig.store.after_select = delete_once_its_row_is_read
    with pytest.raises(NotFound):
        await getattr(engine.run(run.id), call)()


async def test_a_replay_beside_a_sweep_wins_whole_or_is_not_found():
    async def prepare(rig):
        await rig.engine.submit(Workflow("w").step("a", refused), ITEMS)

    outcomes = set()
    async for rig, _, result in races(prepare, lambda rig, _: rig.engine.replay_dead_letter(1), RUNS):
        outcomes.add(isinstance(result, NotFound))
        if not isinstance(result, NotFound):
            assert await rig.engine.service.get_job_context(result.id) == '{"items":[1,2,3]}'
        await rig.advance(PAST)
        assert await work(rig) == {}
    assert outcomes == {True, False}


async def test_a_definition_submitted_while_it_is_swept_is_kept():
    workflow = Workflow("w").gate("g")

    async def prepare(rig):
        await (await rig.engine.submit(workflow)).cancel()

    swept = 0
    async for rig, _, run in races(prepare, lambda rig, _: rig.engine.submit(workflow), RUN_FACTS):
        swept += any(query.table is DEFINITIONS for query in deletions(rig))
        await rig.crash()
        engine = await rig.start(app, retention=DAY)
        assert (await engine.run(run.id).get()).state == "running"
        assert (await work(rig))["definitions"] == 1
    assert swept


async def test_a_cache_entry_renewed_while_it_is_swept_is_kept(rig):
    engine = await rig.start(app)
    workflow = Workflow("w").step("a", fine, cache=HOUR)
    await engine.submit(workflow)
    await rig.advance(HOUR - 1)

    async def renew(query):
        if query.table is CACHE:
            rig.store.after_select = None
            await (await engine.submit(workflow)).wait()

    rig.store.after_select = renew
    await rig.advance(MINUTE)
    assert any(query.table is CACHE for query in deletions(rig))
    assert (await (await engine.submit(workflow)).wait()).steps["a"].state == "cache_hit"


async def test_the_files_size_levels_off(tmp_path):
    path, sizes = tmp_path / "store.db", []
    for day in range(4):
        async with calendar_rig(await open_store(path)) as rig:
            engine = await rig.start(app, retention=HOUR, downtime=day * DAY)
            await engine.enqueue_many(fine, [{}] * 300)
            await asyncio.gather(*(engine.submit(CHILD) for _ in range(100)))
            await rig.advance(MINUTE)
        sizes.append(path.stat().st_size)
    assert sizes[0] > 400_000
    assert sizes[-1] < 1.15 * sizes[0]


@pytest.mark.parametrize("period", [0, -1, "7d", True])
def test_a_bad_period_is_refused(period):
    with pytest.raises(InvalidInput, match="retention must be"):
        Engine(":memory:", retention=period)
