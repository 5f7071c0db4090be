"""Signals that are sent by key, held for a run, or start one."""

import asyncio
import runpy
from datetime import timedelta
from pathlib import Path

import pytest
from callboard import App, Engine, Flow, InvalidInput, Limits, NotFound, Workflow, blocking
from callboard.actors.signals import bundles, held
from callboard.actors.signals.held import HeldSignals
from callboard.persistence.schema import RECEIPTS
from callboard.persistence.store import Query
from callboard.testing import TestEngine
from callboard.workflow.rules import signals

from tests.behaviour.stage import conflict

CHECKOUT = Path(__file__).parents[2] / "examples/checkout.py"
ONE = Workflow("one").wait_for("s")
IDLE = Workflow("idle").gate("end")
SLOW_TO_STOP = Workflow("slow").step("busy", "work", compensate="undo").wait_for("s", after="busy")


async def unread(run):
    return [signal.data for signal in (await run.get()).unread_signals]


async def results(engine, key):
    await engine.settle()
    runs = (await engine.list_runs(key=key, oldest_first=True)).items
    return [(await engine.run(run.id).get()).context.get("s") for run in runs]


async def stopping(engine, stage):
    stage.hold("busy")
    run = await engine.submit(SLOW_TO_STOP, key="k")
    await stage.reached("busy")
    return run


async def test_with_no_active_run_it_is_not_found(engine, stage):
    with pytest.raises(NotFound, match="no run is active for the key 'k'"):
        await engine.signal("s", key="k")
    run = await stopping(engine, stage)
    await run.cancel()
    with pytest.raises(NotFound, match=f"run {run.id} is stopping"):
        await engine.signal("s", key="k")


async def test_it_goes_to_the_active_run_and_not_to_one_that_waits_its_turn(engine):
    first, second = await engine.submit(ONE, key="k"), await engine.submit(ONE, key="k")
    assert [await engine.signal("s", number, key="k") for number in (1, 2)] == [first, second]
    assert await results(engine, "k") == [1, 2]


async def test_held_signals_go_in_order_to_the_next_run_alone_unless_they_have_expired(engine):
    for number, hold in enumerate((100, 10, 100)):
        assert await engine.signal("s", number, key="k", hold=hold) is None
    await engine.restart(downtime=10)
    first, second = await engine.submit(IDLE, key="k"), await engine.submit(IDLE, key="k")
    assert await unread(first) == [0, 2]
    await first.approve("end")
    await engine.restart()
    assert await unread(second) == []


async def test_a_repeat_is_dropped_across_the_keys_runs(engine):
    def send(key="k", **options):
        return engine.signal("s", 1, key=key, idempotency_key="evt", **options)

    assert await asyncio.gather(send(hold=10), send(hold=10)) == [None, None]
    first = await engine.submit(IDLE, key="k")
    await first.approve("end")
    await engine.restart(downtime=3600)
    second = await engine.submit(IDLE, key="k")
    assert await send() == await send(start=ONE) == first
    assert (await unread(first), await unread(second)) == ([1], [])
    assert await send("another", start=ONE) != first


async def test_the_key_of_a_signal_that_expired_can_be_used_again(engine):
    await engine.signal("s", 1, key="k", hold=10, idempotency_key="evt")
    await engine.advance(10)
    await engine.signal("s", 2, key="k", hold=10, idempotency_key="evt")
    assert await unread(await engine.submit(IDLE, key="k")) == [2]


@pytest.mark.parametrize("crash", [False, True])
async def test_a_signal_held_while_a_run_stops_reaches_the_next_in_line(engine, stage, crash, monkeypatch):
    await stopping(engine, stage)
    after = await engine.submit(Workflow("slow").wait_for("s", timeout=5), key="k", on_conflict="cancel")
    assert await engine.signal("s", 1, key="k", hold=60) is None
    with monkeypatch.context() as patch:
        if crash:  # It comes after the key is handed over, and before the signals have been read.
            patch.setattr(HeldSignals, "_collect_soon", lambda self: None)
        stage.release("busy")
        await engine.settle()
    if crash:
        assert (await after.get()).steps["s"].state == "pending"
        await engine.restart(downtime=600)
    assert (await engine.finish(after)).context == {"s": 1}


async def test_a_held_signal_passes_over_a_waiter_that_is_cancelled_with_the_holder(engine):
    halts = Workflow("one").wait_for("x", timeout=1).sleep("tidy", 100, after="x", condition="on_failure")
    await engine.submit(halts, key="k")
    await engine.advance(2)
    await engine.submit(ONE, key="k")
    assert await engine.signal("s", 1, key="k", hold=60) is None
    await engine.submit(ONE, key="k", on_conflict="cancel")
    assert await results(engine, "k") == [None, None, 1]


async def test_signals_that_move_on_come_before_those_that_were_held_since(engine):
    halts = Workflow("one").wait_for("x", timeout=1).wait_for("tidied", after="x", condition="on_failure")
    await engine.submit(halts, key="k")
    await engine.signal("s", 1, key="k", start=IDLE)
    await engine.advance(2)
    assert await engine.signal("s", 2, key="k", hold=60) is None
    await engine.signal("tidied", key="k")
    await engine.settle()
    assert await unread(engine.run((await engine.list_runs(key="k")).items[0].id)) == [1, 2]


async def test_a_retried_run_has_what_was_held_since_it_failed(engine):
    run = await engine.submit(Workflow("w").wait_for("s", timeout=5), key="k")
    assert (await engine.finish(run)).state == "failed"
    await engine.signal("s", 1, key="k", hold=60)
    await run.retry()
    await engine.settle()
    assert (await run.get()).context == {"s": 1}


async def test_a_key_holds_no_more_than_an_inbox(engine, monkeypatch):
    monkeypatch.setattr(signals, "MOST_UNREAD", 2)
    await engine.signal("s", 1, key="k", hold=10)
    await engine.signal("s", 2, key="k", hold=60)
    await engine.restart()
    assert await conflict(engine.signal("s", 3, key="k", hold=60)) == "inbox_full"
    await engine.advance(10)
    await engine.signal("s", 4, key="k", hold=60)
    run = await engine.submit(IDLE, key="k")
    assert await conflict(engine.signal("s", 5, key="k", idempotency_key="refused")) == "inbox_full"
    assert await unread(run) == [2, 4]


async def test_start_signals_sent_at_once_are_each_read_once_and_in_order(engine):
    flow = Workflow("w", context={"own": 1}).gate("go", timeout=1, on_timeout="approve").wait_for("s")
    runs = await asyncio.gather(*(engine.signal("s", n, key="k", start=flow.bind(n=n)) for n in range(4)))
    assert len(set(runs)) == 1
    for _ in runs:
        await engine.restart(downtime=1)
    views = [await engine.run(run.id).get() for run in (await engine.list_runs(oldest_first=True)).items]
    assert [(view.context["s"], view.context["n"], view.context["own"]) for view in views] == [
        (n, n, 1) for n in range(4)
    ]
    assert not any(view.unread_signals for view in views)
    assert [event.child_id for event in await runs[0].history() if event.state == "passed_on"] == [
        views[1].id
    ]


async def test_an_unread_start_signal_starts_its_own_workflow_and_others_stay_behind(engine):
    first = await engine.submit(IDLE, key="k")
    await engine.signal("s", 1, key="k", start=ONE)
    await engine.signal("s", 2, key="k")
    await engine.signal("s", 3, key="k", start=IDLE)
    await engine.restart()
    await first.approve("end")
    assert await results(engine, "k") == [None, 1, None]
    last = (await engine.list_runs(key="k")).items[0]
    assert (await unread(first), last.name, await unread(engine.run(last.id))) == ([2], "idle", [3])


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_start_signal_keeps_its_own_graph_when_the_run_that_has_it_is_replaced(engine, restarts):
    old, new = Workflow("w").wait_for("s"), Workflow("w").sleep("nap", 1)
    first = await engine.submit(old, key="k", debounce=5)
    assert await engine.signal("s", 1, key="k", start=old) == first
    assert await engine.submit(new, key="k", debounce=5) == first
    if restarts:
        await engine.restart()
    await engine.advance(10)
    assert await results(engine, "k") == [None, 1]


async def test_a_workflow_that_never_reads_its_signal_is_started_once(engine, stage):
    run = await engine.signal("s", 1, key="k", start=Workflow("w").step("only", "work"))
    assert (await results(engine, "k"), await unread(run)) == ([None], [1])


async def test_a_function_that_gives_its_signal_back_is_started_once():
    app, starts = App(), []

    @app.task
    async def look() -> int:
        return 1

    @app.workflow
    async def hasty(flow: Flow) -> None:
        starts.append(None)
        if len(starts) < 20:  # Or a failure would never end.
            cached = flow.run(look.bind(), cache=True)
            both = [asyncio.create_task(each) for each in (cached, flow.receive("s"))]
            await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)

    async with TestEngine(app) as engine:
        await engine.finish(await engine.submit(hasty.bind()))
        run = await engine.signal("s", 1, key="k", start=hasty.bind())
        assert (await results(engine, "k"), await unread(run)) == ([None], [1])


async def test_a_start_signal_starts_another_run_if_a_held_one_was_read_in_its_place(engine):
    await engine.signal("s", 1, key="k", hold=60)
    await engine.signal("s", 2, key="k", start=ONE)
    assert await results(engine, "k") == [1, 2]


async def test_start_signals_keep_their_order_around_a_run_that_is_stopping(engine, stage):
    first = await stopping(engine, stage)
    three = Workflow("w").wait_for("a", signal="s").wait_for("b", signal="s").wait_for("c", signal="s")
    await engine.signal("s", 1, key="k", start=three)
    await first.cancel()
    second = await engine.signal("s", 2, key="k", start=three)
    await engine.restart()
    assert await engine.signal("s", 3, key="k", start=three) == second != first
    stage.release("busy")
    assert (await engine.finish(second)).context == {"a": 1, "b": 2, "c": 3}
    assert len((await engine.list_runs()).items) == 2


async def behind_a_gate(engine, count, start):
    first = await engine.submit(IDLE, key="k")
    for number in range(count):
        await engine.signal("s", number, key="k", start=start(number), idempotency_key=f"evt{number}")
    return first


async def all_runs(engine):
    await engine.settle()
    runs = (await engine.list_runs(oldest_first=True, limit=100)).items
    return [await engine.run(run.id).get() for run in runs[1:]]


@pytest.mark.parametrize("crash", [False, True])
async def test_each_run_is_handed_few_entries_however_many_start_signals_wait(engine, monkeypatch, crash):
    monkeypatch.setattr(bundles, "MEMBERS", 2)
    flows = [Workflow(name).sleep("nap", 1).wait_for("s", after="nap") for name in "ab"]
    first = await behind_a_gate(engine, 40, lambda number: flows[number % 3 % 2].bind(n=number))
    await first.approve("end")
    for _ in range(40):
        await (engine.restart(downtime=1) if crash else engine.advance(1))
    views = await all_runs(engine)
    assert [(v.name, v.context["s"], v.context["n"]) for v in views] == [
        ("ab"[number % 3 % 2], number, number) for number in range(40)
    ]
    for view in views:
        assert sum(event.state == "received" for event in await engine.run(view.id).history()) <= 10
    assert await engine.signal("s", 0, key="k", start=ONE, idempotency_key="evt30") == engine.run(
        views[30].id
    )
    await engine.list_runs()
    assert not await engine.host.hub.reader.select(
        Query(RECEIPTS, [("subject", "null", None), ("expires_at", "null", None)])
    )


async def test_bundled_signals_start_one_run_each_if_it_never_reads_and_count_as_unread(engine, monkeypatch):
    monkeypatch.setattr(bundles, "MEMBERS", 2)
    monkeypatch.setattr(signals, "MOST_UNREAD", 20)
    deaf = Workflow("deaf").sleep("nap", 0)
    first = await behind_a_gate(engine, 20, lambda number: deaf if number else IDLE)
    await first.approve("end")
    assert await conflict(engine.signal("s", key="k")) == "inbox_full"
    await engine.run((await all_runs(engine))[0].id).cancel()
    assert [[each.data for each in v.unread_signals] for v in await all_runs(engine)] == [
        [n] for n in range(20)
    ]


async def test_a_function_reads_bundled_signals_in_order(monkeypatch):
    monkeypatch.setattr(bundles, "MEMBERS", 2)
    app = App()

    @app.workflow
    async def reader(flow: Flow) -> list[int]:
        return [await flow.receive("s") for _ in range(15)]

    async with TestEngine(app) as engine:
        await (await behind_a_gate(engine, 30, lambda _: reader.bind())).approve("end")
        results = [await engine.run(view.id).result() for view in await all_runs(engine)]
        assert results == [list(range(15)), list(range(15, 30))]


async def test_many_held_signals_are_given_in_slices_and_stay_ahead_of_a_new_one(engine, monkeypatch):
    monkeypatch.setattr(held, "_SIGNALS_AT_ONCE", 2)
    deliver, slices = signals.deliver, []
    monkeypatch.setattr(
        signals, "deliver", lambda turn, some: (slices.append(len(some)), deliver(turn, some))
    )
    for number in range(9):
        await engine.signal("s", number, key="k", hold=5 if number in (2, 3) else 60)
    await engine.advance(5)
    run, _ = await asyncio.gather(engine.submit(IDLE, key="k"), engine.signal("s", 9, key="k", hold=60))
    await engine.settle()
    assert await unread(run) == [0, 1, 4, 5, 6, 7, 8, 9]
    assert max(slices) == 2


async def test_a_run_to_start_is_held_to_the_limits_when_its_signal_is_sent_and_not_later(tmp_path):
    large = Workflow("large").wait_for("s").wait_for("t").wait_for("u").build()
    async with Engine(tmp_path / "db") as engine:
        first = await engine.submit(IDLE, key="k")
        await engine.signal("s", 1, key="k", start=large)
    async with Engine(tmp_path / "db", limits=Limits(steps=2)) as engine:
        with pytest.raises(InvalidInput, match="too many steps"):
            await engine.signal("s", 2, key="k", start=large)
        await engine.run(first.id).approve("end")
        assert (await (await engine.signal("t", key="k")).get()).context == {"s": 1, "t": None}


async def test_options_that_make_no_sense_are_refused(engine, stage):
    for options, error in [
        ({"hold": 5, "start": ONE}, "give hold or start, not both"),
        ({"hold": 0}, "hold must be more than 0"),
        ({"key": ""}, "the key must not be blank"),
        ({"start": stage.app.tasks["work"].bind()}, "is a task, not a workflow"),
    ]:
        with pytest.raises(InvalidInput, match=error):
            await engine.signal("s", **{"key": "k", **options})


async def test_tenants_do_not_share_signals(tmp_path):
    async with Engine(tmp_path / "db", tenant="a") as a, Engine(tmp_path / "db", tenant="b") as b:
        await a.signal("s", 1, key="k", hold=60, idempotency_key="evt")
        run = await b.submit(IDLE, key="k")
        await b.signal("s", 2, key="k", idempotency_key="evt")
        with pytest.raises(NotFound):
            await a.run(run.id).signal("s")
        assert (await unread(run), await unread(await a.submit(IDLE, key="k"))) == ([2], [1])


def test_a_blocking_engine_sends_them():
    with blocking.Engine(":memory:") as engine:
        assert engine.signal("a", 1, key="k", hold=60) is None
        run = engine.signal("b", 2, key="k", start=Workflow("w").wait_for("a").wait_for("b").wait_for("c"))
        run.signal("c", 3)
        assert run.result(20) == {"a": 1, "b": 2, "c": 3}


async def test_the_checkout_ships_once_whether_its_webhook_comes_early_late_or_twice(capsys):
    await runpy.run_path(str(CHECKOUT))["main"]()
    assert capsys.readouterr().out.splitlines() == [
        *(f"Order {order}: completed, with 0 signals unread" for order in (1, 2, 3)),
        "Shipped: ch_1, ch_2, ch_3",
    ]


async def test_the_checkout_releases_its_stock_if_no_webhook_comes():
    example = runpy.run_path(str(CHECKOUT))
    async with TestEngine(example["app"]) as engine:
        run = await engine.submit(example["checkout"], {"order": 1}, key="order:1")
        await engine.settle()
        assert example["reserved"] == {1}
        await engine.advance(timedelta(hours=1))
        assert ((await run.get()).state, example["reserved"]) == ("compensated", set())
