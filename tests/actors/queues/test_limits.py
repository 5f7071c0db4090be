"""Named limits on concurrency and rate."""

import sys

import pytest
from callboard import App
from callboard.actors.queues import backlog, limiter

from tests.actors.leader_rig import leader_rig, payloads


def numbered(count, **same):
    return [{"n": n, **same} for n in range(count)]


class LineCounter:
    """Counts the lines that the backlog and the limiter run: a cost that a busy machine does not change."""

    def __enter__(self):
        self.lines, self._before = 0, sys.gettrace()
        sys.settrace(self._called)
        return self

    def __exit__(self, *_):
        sys.settrace(self._before)

    def _called(self, frame, event, _):
        return self._count if frame.f_code.co_filename in (backlog.__file__, limiter.__file__) else None

    def _count(self, *_):
        self.lines += 1
        return self._count


@pytest.mark.parametrize("key", [None, "account"])
async def test_ten_thousand_urgent_blocked_jobs_hold_up_none_and_are_passed_over_once(rig, key):
    rig.declare("limited", rig.app.limit("one", concurrent=1, key=key))
    engine = await rig.start()
    await engine.enqueue_many("limited", numbered(10_000, account="busy"), priority=9)
    await engine.enqueue("limited" if key else "free", {"n": "humble", "account": "idle"})
    held = await rig.claim(1) + await rig.claim(1, wait=10)  # They are passed over in several turns.
    assert payloads(held) == [0, "humble"]
    with LineCounter() as cost:
        await rig.report(held)
        assert payloads(await rig.claim()) == [1]
    assert cost.lines < 500


PER_KEY = {"name": "key", "concurrent": 1, "key": "key"}
RATE_PER_KEY = {"name": "rate", "rate": (1, 60), "key": "key"}
SHARED = {"name": "shared", "concurrent": 2}


@pytest.mark.parametrize(
    ("limits", "key_of"),
    [
        pytest.param([SHARED], lambda n: 0, id="shared"),
        pytest.param([RATE_PER_KEY], lambda n: n // 2, id="many keys"),
        pytest.param([RATE_PER_KEY, SHARED], lambda n: n // 2, id="many keys, shared"),
        pytest.param([PER_KEY, SHARED], lambda n: n % 3, id="few keys, shared"),
        pytest.param([SHARED, PER_KEY], lambda n: n % 3, id="shared, few keys"),
    ],
)
async def test_the_cost_of_draining_a_limited_backlog_is_linear(limits, key_of):
    async def cost(count):
        async with leader_rig() as rig:
            rig.declare("t", *[rig.app.limit(**limit) for limit in limits])
            await (await rig.start()).enqueue_many("t", [{"key": key_of(n)} for n in range(count)])
            with LineCounter() as counter:
                running, done = [], 0
                for _ in range(2):
                    while running := running + await rig.claim(3 - len(running)):
                        done += len(await rig.report([running.pop(0)]))
                    await rig.advance(60)
            assert done == count
            return counter.lines

    assert await cost(400) < 4.3 * await cost(100)


@pytest.mark.parametrize(
    "ending", ["completed", "failed", "refused", "released", "lost", "cancel", "expiry", "timeout", "death"]
)
async def test_each_way_of_ending_frees_the_slot_once(rig, ending):
    rig.declare("t", rig.app.limit("two", concurrent=2))
    engine = await rig.start()
    first = await engine.enqueue("t", timeout=15 if ending == "timeout" else 300)
    await engine.enqueue_many("t", [None] * 5)
    ended = await rig.claim(1, lease=15 if ending == "expiry" else 100, worker="first")
    assert len(await rig.claim(lease=100)) == 1
    if ending == "cancel":
        await first.cancel()
    elif ending == "death":
        await rig.work.detach("first", died=True)
    elif ending in ("expiry", "timeout"):
        await rig.advance(16)
    else:
        await rig.report(ended * 2, ending)
    if ending in ("cancel", "timeout"):  # Its handler is running until its worker says otherwise.
        assert await rig.claim() == []
        await rig.report(ended)
    assert len(await rig.claim()) == 1
    await rig.report(ended)
    assert await rig.claim() == []
    await rig.start()
    assert await rig.claim() == []


async def test_a_rate_is_exact_across_workers_retries_and_restarts(rig):
    rig.declare("t", rig.app.limit("api", rate=(3, 10)))
    await (await rig.start()).enqueue_many("t", numbered(20), retry_delay=0)
    await rig.report(await rig.claim(2, worker="a"), "failed")
    await rig.advance(4)
    await rig.start()
    assert len(await rig.claim(worker="b")) == 1
    counts = []
    for _ in range(10):
        await rig.advance(2)
        counts.append(len(await rig.claim(lease=100)))
    assert counts == [0, 0, 2, 0, 1, 0, 0, 2, 0, 1]


@pytest.mark.parametrize("ticks", range(1, 5))
async def test_a_window_that_ends_in_the_middle_of_a_claim_strands_no_job(rig, ticks):
    rig.declare("t", rig.app.limit("api", rate=(1, 10)))
    engine = await rig.start()
    await engine.enqueue("t")
    await rig.report(await rig.claim())
    await engine.enqueue("t")
    await rig.advance(9)
    # Real time moves on between any two readings of the clock.
    readings = iter([rig.clock.time] * ticks)
    rig.clock.now = lambda: next(readings, rig.clock.time + 1)
    claimed = await rig.claim()
    del rig.clock.now
    await rig.advance(2)
    assert len(claimed + await rig.claim()) == 1


async def test_a_limit_that_is_raised_or_dropped_frees_its_jobs_at_once(rig):
    await (await rig.start()).enqueue_many("t", numbered(6))
    counts = []
    for most in (1, 3, None):
        rig.app = App()
        rig.declare("t", *([rig.app.limit("daily", rate=(most, 86_400))] if most else []))
        await rig.attach("t")
        counts.append(len(await rig.claim()))
    assert counts == [1, 2, 3]


async def test_a_key_is_read_as_a_parameter_would_be_and_leaves_nothing_behind(rig):
    per_account = rig.app.limit("account", concurrent=1, rate=(9, 60), key="account")
    rig.app.task(name="t", limits=[per_account])(lambda account: None)
    engine = await rig.start()
    await engine.enqueue("t", {"n": 0}, args=["a"])
    await engine.enqueue_many("t", [{"n": 1, "account": "a"}, {"n": 2, "account": "b"}, {"n": 3}, {"n": 4}])
    for expected in ([0, 2, 3], [1, 4]):
        claimed = await rig.claim()
        assert payloads(claimed) == expected
        await rig.report(claimed)
    await rig.advance(60)
    assert (rig.hub.limiter._buckets, rig.hub.limiter.occupied) == ({}, {})


async def test_jobs_that_were_often_lost_run_one_at_a_time_beside_the_others(rig):
    engine = await rig.start()
    await engine.enqueue_many("t", numbered(3))
    for _ in range(4):
        await rig.report(await rig.claim(), "lost")
    await engine.enqueue("t", {"n": "new"})
    claimed = await rig.claim()
    assert payloads(claimed) == [0, "new"]
    await rig.report(claimed)
    assert payloads(await rig.claim()) == [1]
