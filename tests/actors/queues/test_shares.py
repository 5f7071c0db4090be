"""Tenants and queues share a worker's slots by what they hold, and idle queues cost nothing."""

import asyncio
from collections import Counter

import pytest
from callboard.actors.contract.requests import NewJob
from callboard.actors.queues import shares
from callboard.actors.queues.backlog import Backlog
from callboard.actors.queues.shares import level
from hypothesis import given
from hypothesis import strategies as st


async def enqueue(rig, count, queue="default", tenant="default", task="work"):
    await rig.leader.service(tenant).enqueue([NewJob(task, "{}", (("queue", queue),)) for _ in range(count)])


def places(deliveries):
    return Counter((each.tenant, each.queue) for each in deliveries)


@given(st.lists(st.integers(0, 9), max_size=8), st.integers(1, 30))
def test_each_slot_goes_to_a_rival_that_then_holds_fewest(counts, slots):
    held = {str(rival): count for rival, count in enumerate(counts)}
    given = level(held, {rival: count for rival, count in held.items() if count}, slots)
    expected = counts.copy()
    for _ in range(slots if counts else 0):
        expected[expected.index(min(expected))] += 1
    assert sorted(count + given.get(rival, 0) for rival, count in held.items()) == sorted(expected)
    assert all(count > 0 for count in given.values())


@pytest.mark.parametrize("quick", [("default", "quick"), ("other", "slow")])
@pytest.mark.parametrize("restart", [False, True])
async def test_slow_jobs_do_not_come_to_hold_every_slot(rig, quick, restart):
    await rig.start()
    await enqueue(rig, 50, "slow")
    await enqueue(rig, 50, quick[1], quick[0])
    claimed = await rig.claim(10)
    assert places(claimed) == {("default", "slow"): 5, quick: 5}
    if restart:
        await rig.start()
    for _ in range(3):
        await rig.report([each for each in claimed if (each.tenant, each.queue) == quick])
        claimed = [each for _ in range(5) for each in await rig.claim(1)]
        assert places(claimed) == {quick: 5}


async def test_a_tenant_gains_nothing_by_having_many_queues(rig):
    await rig.start()
    for number in range(20):
        await enqueue(rig, 2, f"q{number}", "many")
    await enqueue(rig, 20, tenant="one")
    assert Counter(each.tenant for each in await rig.claim(10)) == {"many": 5, "one": 5}


async def test_what_a_queue_holds_on_other_workers_does_not_count(rig):
    await rig.start()
    await enqueue(rig, 30, "a")
    await rig.claim(20, worker="dedicated", queues=("a",))
    await enqueue(rig, 30, "b")
    assert places(await rig.claim(4)) == {("default", "a"): 2, ("default", "b"): 2}


async def test_slots_that_one_cannot_fill_go_to_the_others_and_equals_take_turns(rig):
    await rig.start()
    for queue, count in (("a", 1), ("b", 9), ("c", 9)):
        await enqueue(rig, count, queue)
    claimed = await rig.claim(9)
    assert Counter(each.queue for each in claimed) == {"a": 1, "b": 4, "c": 4}
    order = []
    for _ in range(4):
        await rig.report(claimed)
        claimed = await rig.claim(1)
        order.append(claimed[0].queue)
    assert order in (["b", "c", "b", "c"], ["c", "b", "c", "b"])
    await rig.report(claimed)
    assert not rig.hub.jobs.shares.held


@pytest.mark.parametrize("spread", ["queue", "tenant"])
async def test_a_claim_looks_at_no_more_backlogs_than_it_needs(rig, monkeypatch, spread):
    rig.declare("work")
    await rig.start()
    await asyncio.gather(*(enqueue(rig, 1, task="unserved", **{spread: f"u{n}"}) for n in range(200)))
    assert await rig.claim(tasks=["work"]) == []
    await asyncio.gather(*(enqueue(rig, 1, **{spread: f"s{n}"}) for n in range(200)))
    looked, offers = set(), Backlog.offers
    monkeypatch.setattr(Backlog, "offers", lambda self, serves: looked.add(self) or offers(self, serves))
    assert len(await rig.claim(3, tasks=["work"])) == len(looked) == 3

    # A backlog that was passed over is looked at again once it has something for this worker.
    await rig.claim(200, tasks=["work"])
    await enqueue(rig, 1, **{spread: "u7"})
    assert [getattr(each, spread) for each in await rig.claim(tasks=["work"])] == ["u7"]


async def test_workers_are_served_however_many_kinds_have_come_and_gone(rig, monkeypatch):
    monkeypatch.setattr(shares, "_MOST_AUDIENCES", 2)
    await rig.start()
    for queue in "abcabc":
        assert await rig.claim(queues=(queue,)) == []
        await enqueue(rig, 1, queue)
        assert [each.queue for each in await rig.claim(queues=(queue,))] == [queue]
