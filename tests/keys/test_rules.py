"""The rules of keys, on a virtual clock. Tests that take `away` run with the work in memory and on disk."""

import asyncio
import threading
from contextlib import asynccontextmanager
from random import Random

import pytest
from callboard import App, Context, Flow, InvalidInput, NonRetryable, Workflow
from callboard.actors.keys import line, on_disk
from callboard.actors.keys.keys import JobLines, RunLines
from callboard.actors.paging import overflow
from callboard.testing import TestEngine
from callboard.workflow.rules import advance, fan_out

from tests.test_examples import load, script


class Shop:
    def __init__(self):
        self.app = app = App()
        self.log, self.broken = [], set()
        self.gate = asyncio.Event()

        @app.task(retry_delay=10, jitter=0, backoff="fixed")
        async def work(name: str, ctx: Context, fails: int = 0, holds: bool = False):
            self.log.append(name)
            if holds:
                await self.gate.wait()
            if name in self.broken:
                raise NonRetryable("broken")
            if ctx.attempt <= fails:
                raise RuntimeError("not yet")
            return name

        @app.task
        async def other(name: str):
            self.log.append(name)

        @app.task(max_retries=0)
        async def undo(result):
            self.log.append(f"undo {result}")
            if "undo" in self.broken:
                raise NonRetryable("broken")


@pytest.fixture
def shop(monkeypatch):
    monkeypatch.setattr(line, "PAGE", 3)
    return Shop()


@pytest.fixture
async def engine(shop):
    async with TestEngine(shop.app) as engine:
        yield engine


@pytest.fixture(params=["in memory", "evicted", "crashed"])
def away(request, engine):
    """Lets the leader forget what waits. At most 8 seconds pass."""

    async def away():
        if request.param == "evicted":
            await engine.advance(8)
        elif request.param == "crashed":
            await engine.restart()

    return away


def job(engine, name, task="work", key="k", **options):
    extra = {field: options.pop(field) for field in ("fails", "holds") if field in options}
    return engine.enqueue(task, {"name": name, **extra}, key=key, **options)


def run(engine, name, workflow="w", sleep=100, **options):
    flow = Workflow(workflow, timeout=150).step("a", "work").sleep("nap", sleep, after="a")
    return engine.submit(flow, {"name": name}, key="k", **options)


async def test_a_retry_wait_keeps_the_key_and_a_long_line_keeps_its_order(engine, shop, away):
    await job(engine, "first", fails=3)
    names = [str(number) for number in range(20)]
    for name in names:
        last = await job(engine, name, priority=int(name))
    await engine.settle()
    await away()
    assert shop.log == ["first"]
    (queue,) = await engine.list_queues()
    assert (queue.pending, queue.scheduled) == (0, 21)
    await engine.finish(last)
    assert shop.log == ["first"] * 4 + names
    (queue,) = await engine.list_queues()
    assert (queue.pending, queue.scheduled) == (0, 0)


async def test_a_trigger_during_a_job_causes_exactly_one_more(engine, shop):
    running = await job(engine, "1", holds=True, on_conflict="replace")
    await engine.settle()
    handles = [await job(engine, name, on_conflict="replace") for name in "234"]
    assert [each.created for each in handles] == [True, False, False]
    assert len({running, *handles}) == 2
    shop.gate.set()
    await engine.finish(handles[0])
    assert shop.log == ["1", "4"]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("skip", "a b .........."), ("replace", "a new .........."), ("cancel", ".......... new")],
)
async def test_a_policy_touches_only_its_own_task(engine, shop, away, policy, expected):
    await engine.pause_queue("default")
    await job(engine, "a", delay=100)
    await job(engine, "b")
    for _ in range(10):
        await job(engine, ".", "other")
    await away()
    assert (await job(engine, "new", on_conflict=policy)).created == (policy == "cancel")
    await away()
    await engine.resume_queue("default")
    await engine.advance(200)
    assert "".join(shop.log) == expected.replace(" ", "")


@pytest.mark.parametrize("same_time", [False, True])
async def test_a_job_paged_out_between_replacements_runs_as_the_last(engine, shop, monkeypatch, same_time):
    monkeypatch.setattr(overflow, "WAITING_BYTES", 50_000)
    await engine.restart()
    await engine.pause_queue("default")
    await engine.pause_queue("full")
    await engine.enqueue_many("other", [{"name": "."}] * 3)
    now = {"run_at": engine.now()} if same_time else {}
    first = await job(engine, "first", **now)
    await engine.enqueue_many("other", [{"name": "fills memory"}] * 200, queue="full")
    await job(engine, "second", on_conflict="replace", delay=86_400)
    await engine.advance(100)
    assert first.id not in engine.host.hub.jobs
    await job(engine, "third", on_conflict="replace", **now)
    await engine.resume_queue("default")
    await engine.settle()
    assert sorted(shop.log) == [".", ".", ".", "third"]
    assert (await first.get()).state == "completed"


async def test_cancel_reaches_all_of_a_long_line(engine, shop, away):
    await job(engine, "held", "other", delay=100)
    await engine.enqueue_many("work", [{"name": "old"}] * 20, key="k")
    await away()
    await job(engine, "new", on_conflict="cancel")
    await job(engine, "later")
    await away()
    await engine.advance(200)
    assert shop.log == ["held", "new", "later"]
    assert len((await engine.list_jobs(key="k", state="cancelled")).items) == 20


@pytest.mark.parametrize("line_is_empty", [False, True])
async def test_a_cancel_that_waits_for_the_disk_spares_later_work(engine, shop, monkeypatch, line_is_empty):
    reading, has_read, fetched = asyncio.Event(), asyncio.Event(), RunLines._fetched

    @asynccontextmanager
    async def slowly(self, ids, strict):
        if not strict:
            reading.set()
            await has_read.wait()
        async with fetched(self, ids, strict) as runs:
            yield runs

    held, old = await run(engine, "held", "other"), await run(engine, "old")
    await engine.advance(8)
    monkeypatch.setattr(RunLines, "_fetched", slowly)
    new = await run(engine, "new", on_conflict="cancel")
    await reading.wait()
    await old.cancel()
    if line_is_empty:
        await new.cancel()
        await held.cancel()
    await old.retry()
    has_read.set()
    assert (await engine.finish(old)).state == "completed"


@pytest.mark.parametrize("policy", ["skip", "replace"])
async def test_a_newcomer_is_not_merged_with_work_that_a_cancel_has_yet_to_reach(
    engine, shop, monkeypatch, policy
):
    reading, has_read, cancel_some = asyncio.Event(), asyncio.Event(), JobLines._cancel_some

    async def slowly(self, line, name):
        reading.set()
        await has_read.wait()
        await cancel_some(self, line, name)

    await job(engine, "held", "other", delay=100)
    await job(engine, "old")
    await engine.advance(8)
    monkeypatch.setattr(JobLines, "_cancel_some", slowly)
    new = await job(engine, "new", on_conflict="cancel")
    await reading.wait()
    await new.cancel()
    await job(engine, "last", on_conflict=policy)
    has_read.set()
    await engine.advance(200)
    assert shop.log == ["held", "last"]


@pytest.mark.parametrize("start", [job, run])
async def test_debounce_waits_for_quiet_but_no_longer_than_its_cap(engine, shop, away, start):
    began = engine.now()
    for name in "abc":
        handle = await start(engine, name, debounce=60, debounce_max=150)
        await away()
        await engine.advance(50 - (engine.now() - began).total_seconds() % 50 - (name == "c"))
    assert shop.log == []
    assert "it is due at" in str((await handle.get()).waiting_for)
    await engine.advance(1)
    assert shop.log == ["c"]
    await engine.finish(handle)
    await start(engine, "d", debounce=60)
    await engine.advance(59)
    assert shop.log == ["c"]
    await engine.advance(1)
    assert shop.log == ["c", "d"]


@pytest.mark.parametrize("as_run", [False, True])
async def test_cancel_waits_for_a_thread_that_runs_on(shop, as_run):
    entered, may_end = threading.Event(), threading.Event()

    @shop.app.task
    def stubborn(name: str):
        entered.set()
        may_end.wait(20)
        shop.log.append(name)

    async with TestEngine(shop.app) as engine:
        target = Workflow("w").step("a", stubborn) if as_run else stubborn
        start = engine.submit if as_run else engine.enqueue
        old = await start(target, {"name": "old"}, key="k")
        await asyncio.to_thread(entered.wait, 20)
        new = await start(target, {"name": "new"}, key="k", on_conflict="cancel")
        assert (await old.get()).state == "cancelled"
        assert "is still running" in str((await new.get()).waiting_for)
        may_end.set()
        await engine.finish(new)
    assert shop.log == ["old", "new"]


async def test_a_waiting_runs_deadline_counts_from_its_start(engine, shop, away):
    handles = [await run(engine, name) for name in "abcdefghij"]
    await engine.settle()
    await away()
    await handles[1].cancel()
    await handles[8].cancel()
    await away()
    await engine.finish(handles[-1])
    assert "".join(shop.log) == "acdefghj"
    assert [(await each.get()).state for each in handles].count("completed") == 8
    assert [event.state for event in (await handles[2].history())[:2]] == ["waiting", "running"]


async def test_a_retry_and_a_replay_rejoin_the_line(engine, shop, away):
    shop.broken = {"job", "run"}
    await engine.finish(await job(engine, "job"))
    await engine.finish(failed := await run(engine, "run"))
    letter = (await engine.list_dead_letters()).items[-1]
    shop.broken, shop.log = set(), []
    await job(engine, "job before", delay=50)
    await run(engine, "run before")
    await engine.settle()
    await away()
    await failed.retry()
    await engine.replay_dead_letter(letter.id)
    assert (await run(engine, "run after", on_conflict="replace")).created
    await away()
    assert (await failed.get()).state == "running"
    await engine.advance(400)
    assert shop.log == ["run before", "job before", "job", "run", "run after"]
    assert (await failed.get()).state == "completed"


async def test_a_rollback_needs_the_key(engine, shop, away):
    saga = (
        Workflow("saga")
        .step("a", "work", payload={"name": "a"}, compensate="undo")
        .step("b", "work", payload={"name": "b"}, after="a")
    )
    shop.broken = {"b", "undo"}
    stuck = await engine.submit(saga, key="k")
    await run(engine, "next")
    await engine.settle()
    assert shop.log == ["a", "b", "undo a", "next"]
    shop.broken, shop.log = set(), []
    await stuck.retry()
    await away()
    await engine.settle()
    assert shop.log == []
    assert (await engine.finish(stuck)).state == "compensated"
    assert shop.log == ["undo a"]


async def test_a_holder_that_is_only_on_disk_keeps_its_key(engine, shop, monkeypatch):
    monkeypatch.setattr(overflow, "WAITING_BYTES", 0)
    await engine.restart()
    first = await job(engine, "a", delay=100)
    await engine.advance(10)
    assert first.id not in engine._leader.hub.jobs
    await job(engine, "b")
    await job(engine, "elsewhere", key="other")
    await engine.advance(100)
    assert shop.log == ["elsewhere", "a", "b"]


async def test_a_large_run_waits_out_its_debounce_and_retries_in_its_turn(engine, shop, away, monkeypatch):
    monkeypatch.setattr(advance, "STEPS_PER_TURN", 10)
    wide = Workflow("wide").step("a", "work")
    for number in range(70):
        wide = wide.sleep(f"nap{number}", 0, after="a")
    await run(engine, "first")
    large = await engine.submit(wide, {"name": "large"}, key="k", debounce=200)
    await engine.advance(199)
    assert shop.log == ["first"]
    await engine.finish(large)
    await run(engine, "second")
    await large.retry(from_step="a")
    await engine.settle()
    await away()
    assert shop.log == ["first", "large", "second"]
    assert (await engine.finish(large)).state == "completed"
    assert shop.log[3:] == ["large"]


@pytest.mark.parametrize("steps_per_turn", [1, 2, 1000])
async def test_a_retry_that_is_cancelled_in_line_is_undone_in_its_turn(
    engine, shop, away, monkeypatch, steps_per_turn
):
    monkeypatch.setattr(advance, "STEPS_PER_TURN", steps_per_turn)
    chain = Workflow("chain").step("a", "work", compensate="undo")
    chain.sleep("b", 0, after="a").sleep("c", 0, after="b")
    first = await engine.submit(chain, {"name": "first"}, key="k")
    await engine.finish(first)
    await run(engine, "second")
    await first.retry(from_step="b")
    await engine.settle()
    await away()
    await first.cancel()
    await engine.settle()
    assert ((await first.get()).state, shop.log) == ("compensating", ["first", "second"])
    await away()
    assert ((await engine.finish(first)).state, shop.log[2:]) == ("compensated", ["undo first"])


@pytest.mark.parametrize("key", ["k", "its own"])
async def test_a_child_may_have_a_key_but_not_an_ancestors(engine, shop, monkeypatch, key):
    def inherit(parent, child):
        child.key = key

    monkeypatch.setattr(fan_out, "inherit", inherit)
    child = Workflow("child").step("a", "work", payload={"name": "child"})
    parent = await engine.submit(Workflow("parent").sub_workflow("child", child), key="k")
    done = await engine.finish(parent)
    assert (done.state, shop.log) == (("failed", []) if key == "k" else ("completed", ["child"]))
    assert (f"run {parent.id}, holds the key 'k'" in (done.error or "")) == (key == "k")


@pytest.mark.parametrize("kind", ["graph", "function"])
async def test_a_child_that_asked_for_an_ancestors_key_fails_again_when_retried(shop, kind):
    @shop.app.workflow
    async def child(flow: Flow):
        await flow.sleep(1)

    @shop.app.workflow
    async def parent(flow: Flow):
        graph = Workflow("graph").step("a", "work", payload={"name": "child"})
        await flow.run((graph if kind == "graph" else child).bind(), key="k")

    async with TestEngine(shop.app) as engine:
        first = await engine.submit(parent.bind(), key="k")
        for downtime in (None, 0, 60):
            assert "holds the key 'k'" in ((await engine.finish(first)).error or "")
            if downtime is not None:
                await engine.restart(downtime=downtime)
            await first.retry()
        assert ((await engine.finish(first)).state, shop.log) == ("failed", [])
        assert (await engine.finish(await run(engine, "next"))).state == "completed"


def test_the_example_indexes_each_shop_once(tmp_path):
    lines = script("debounced_reindex", cwd=tmp_path)
    assert lines == ["north: indexed kettle, mug, teapot", "south: indexed sofa"]


async def test_the_example_indexes_a_shop_that_is_never_quiet():
    example = load("debounced_reindex")
    async with TestEngine(example["app"]) as engine:
        for number in range(130):
            await example["add_product"](engine, "north", f"mug {number}")
            await engine.advance(0.5)
        assert len(engine.calls) == 1
        await engine.advance(1)
        assert len(engine.calls) == 2


async def test_the_idempotency_key_is_checked_first(engine, shop, away):
    await job(engine, "holder", "other", delay=100)
    await away()
    twins = await asyncio.gather(*(job(engine, "a", idempotency_key="1", debounce=5) for _ in range(2)))
    assert sorted(each.created for each in twins) == [False, True]
    await job(engine, "b", idempotency_key="2", debounce=5)
    await job(engine, "a", idempotency_key="1", debounce=5)
    await engine.advance(200)
    assert shop.log == ["holder", "b"]


async def test_a_handler_can_queue_behind_itself(shop):
    @shop.app.task
    async def again(ctx: Context):
        await ctx.enqueue("work", {"name": "next"}, key="k")
        await ctx.enqueue("work", {"name": "last"}, key="k", on_conflict="replace")
        shop.log.append("again")

    async with TestEngine(shop.app) as engine:
        await engine.enqueue(again, key="k")
        await engine.settle()
    assert shop.log == ["again", "last"]


async def test_a_large_argument_that_replaced_another_is_kept(engine, shop, away):
    handle = await job(engine, "a" * 40_000, debounce=100)
    await away()
    await job(engine, "b" * 40_000, debounce=3 * 3600)
    await away()
    assert (await engine.finish(handle)).result == "b" * 40_000


@pytest.mark.parametrize("behind", [False, True])
async def test_a_replacement_moves_to_its_own_queue(engine, shop, away, behind):
    await engine.pause_queue("old")
    if behind:
        await job(engine, "first", "other", delay=100)
    handle = await job(engine, "a", queue="old", max_retries=0)
    await away()
    for queue in ("old", "between", "new"):
        await job(engine, "b", queue=queue, debounce=50, fails=1, max_retries=1)
    await away()
    done = await engine.finish(handle)
    assert (done.result, done.queue) == ("b", "new")
    assert not any(each.pending or each.scheduled or each.running for each in await engine.list_queues())


@asynccontextmanager
async def two_busy_customers(shop, *customers):
    """Gives a function that enqueues for a customer, and one that frees a customer's limit."""
    gates, started, busy = {each: asyncio.Event() for each in customers}, asyncio.Queue(), {}

    @shop.app.task(limits=[shop.app.limit("each", concurrent=1, key="customer")])
    async def bill(customer: str, name: str | None):
        if name is None:
            started.put_nowait(None)
            await gates[customer].wait()
        else:
            shop.log.append(name)

    async with TestEngine(shop.app) as engine:

        async def enqueue(customer, name, **options):
            waiter = await engine.enqueue(bill.bind(customer, name), **options)
            async with asyncio.timeout(10):
                while "has no room" not in ((await waiter.get()).waiting_for or ""):
                    await asyncio.sleep(0)

        async def free(customer):
            gates[customer].set()
            await busy.pop(customer).wait()
            if not busy:  # The engine cannot settle while a handler waits.
                await engine.settle()

        for customer in customers:
            busy[customer] = await engine.enqueue(bill.bind(customer, None))
            await started.get()
        yield enqueue, free


async def test_a_job_that_is_replaced_into_another_limit_strands_none_behind_it(shop):
    async with two_busy_customers(shop, "a", "b") as (enqueue, free):
        await enqueue("a", "before")
        await enqueue("a", "old", key="k")
        await enqueue("a", "behind")
        await enqueue("b", "new", key="k", on_conflict="replace")
        await free("a")
        await free("b")
        assert sorted(shop.log) == ["before", "behind", "new"]


async def test_a_replaced_job_reads_its_limits_key_again_from_a_large_value(shop):
    a, b = "a" * 20_000, "b" * 20_000
    async with two_busy_customers(shop, a, b) as (enqueue, free):
        await enqueue(a, "old", key="k")
        await enqueue(b, "new", key="k", on_conflict="replace")
        await free(a)
        while_busy = shop.log.copy()
        await free(b)
        assert (while_busy, shop.log) == ([], ["new"])


async def test_a_replaced_job_is_claimed_at_its_new_priority(shop):
    async with TestEngine(shop.app, concurrency=1) as engine:
        await engine.pause_queue("default")
        await job(engine, "old", priority=9)
        await job(engine, "middle", key=None, priority=5)
        await job(engine, "new", priority=0, on_conflict="replace")
        await engine.resume_queue("default")
        await engine.settle()
        assert shop.log == ["middle", "new"]


async def test_a_function_still_goes_back_after_a_cancel_while_it_waited_for_its_key(shop):
    @shop.app.workflow
    async def once(flow: Flow) -> None:
        await flow.run(shop.app.tasks["other"].bind("ran"))

    async with TestEngine(shop.app) as engine:
        first = await engine.submit(once.bind(), key="k")
        await engine.finish(first)
        holder = await engine.submit(Workflow("holder").gate("end"), key="k")
        await first.retry(from_step="once")
        await first.cancel()
        await holder.approve("end")
        await engine.restart()
        await first.retry()
        assert ((await engine.finish(first)).state, shop.log) == ("completed", ["ran", "ran"])


@pytest.mark.parametrize("seed", range(4))
async def test_any_mixture_matches_a_list_for_each_key(engine, shop, seed, monkeypatch):
    random, lines = Random(seed), {key: [] for key in "xy"}
    if seed % 2:  # Holders leave memory too, and what is on disk is often scanned again.
        monkeypatch.setattr(overflow, "WAITING_BYTES", 0)
        monkeypatch.setattr(on_disk, "STALE_AFTER", 5)
        await engine.restart()
    await engine.pause_queue("default")
    for number in range(120):
        key, task = random.choice("xy"), random.choice(["work", "other"])
        (policy,) = random.choices(["queue", "skip", "replace", "cancel"], [20, 3, 5, 1])
        handle, name = await job(engine, f"{key}{number}", task, key, on_conflict=policy), f"{key}{number}"
        same = [each for each in lines[key] if each[1] == task]
        if same and policy in ("skip", "replace"):
            assert (handle.id, handle.created) == (same[-1][0], False)
            same[-1][2] = name if policy == "replace" else same[-1][2]
        else:
            kept = [each for each in lines[key] if policy != "cancel" or each not in same]
            lines[key] = [*kept, [handle.id, task, name]]
        chance = random.random()
        if chance < 0.04:
            await engine.restart()
        elif chance < 0.1:
            await engine.advance(8)
        elif chance < 0.2:
            await engine.job(lines[key].pop(random.randrange(len(lines[key])))[0]).cancel()
    await engine.resume_queue("default")
    await engine.advance(10)
    for key, expected in lines.items():
        assert [name for name in shop.log if name[0] == key] == [name for _, _, name in expected]
    assert not engine._leader.hub.keys.in_use


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"on_conflict": "skip"}, "on_conflict needs a key"),
        ({"debounce": 1}, "debounce needs a key"),
        ({"key": " "}, "the key must not be blank"),
        ({"key": 7}, "the key must be a string"),
        ({"key": "k", "on_conflict": "replase"}, "did you mean 'replace'"),
        ({"key": "k", "debounce": 1, "on_conflict": "skip"}, "on_conflict cannot be 'skip'"),
        ({"key": "k", "debounce": 0}, "debounce must be more than 0"),
        ({"key": "k", "debounce": 1, "delay": 1}, "no delay or run_at"),
        ({"key": "k", "debounce_max": 1}, "debounce_max needs debounce"),
        ({"key": "k", "debounce": 2, "debounce_max": 1}, "must be at least debounce"),
    ],
)
async def test_options_that_cannot_work_are_refused(engine, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        await engine.enqueue("work", {"name": "a"}, **options)
