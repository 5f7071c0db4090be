"""Far more waiting work than memory should hold."""

import asyncio
import signal
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from callboard import Workflow

from ..features.workloads import expect
from . import ledger, tasks
from .rig import MOST_MB, Rig, each

BATCH = 1000
PRIORITIES = 5
DAY = 86_400
IDLE_SECONDS = 3
PARKED = Workflow("parked").gate("review", timeout=20 * DAY).step("ship", tasks.work, after="review")


async def limit_backlog(rig: Rig) -> None:
    await rig.start()
    count = rig.size(500_000, least=BATCH)

    async def fill(first: int) -> None:
        payloads = [{"number": n, "customer": n} for n in range(first, count)[:BATCH]]
        await rig.client.enqueue_many(tasks.mail, payloads)

    await rig.client.pause_queue("mail")
    await each(fill, range(0, count, BATCH), at_once=3)
    async with rig.probed(f"resume_queue on {count:,} limited jobs", turn_target=True):
        await rig.client.resume_queue("mail")
        await ledger.reach("mail", tasks.MAILS_A_MINUTE)
    await rig.replace_leader(signal.SIGTERM)
    async with rig.probed("After the handover", turn_target=True):
        await asyncio.sleep(rig.size(6))
    starts = [entry.at for entry in ledger.entries("mail")]
    within_a_minute = sum(at < starts[0] + 59 for at in starts)
    expect(within_a_minute, tasks.MAILS_A_MINUTE, "the starts that the rate limit allowed")
    rig.figure("The new leader's peak, MB", rig.leader.peak_mb(), most=MOST_MB)


@dataclass
class Pile:
    """The due jobs of one paused queue. Those to be drained lie all through it, at higher priorities."""

    task: Any
    queue: str
    batches: int
    drained_batches: int

    @property
    def kind(self) -> str:
        return self.task.declaration.name

    def payloads(self, first: int) -> list[dict[str, int]]:
        if self.task is tasks.limited:
            return [{"number": n, "customer": customer_of(n)} for n in range(first, first + BATCH)]
        return [{"number": n} for n in range(first, first + BATCH)]

    def stretches(self) -> list[range]:
        """Each starts with one batch that is to be drained."""
        edges = [n * self.batches // self.drained_batches for n in range(self.drained_batches + 1)]
        return [range(edges[n], edges[n + 1]) for n in range(self.drained_batches)]

    def claim_order(self) -> list[int]:
        ranked = sorted(enumerate(self.stretches()), key=lambda pair: -priority_of(pair[0]))
        return [stretch[0] * BATCH + n for _, stretch in ranked for n in range(BATCH)]

    async def usual_rate(self, rig: Rig) -> float:
        """Jobs a second from the first enqueue to the last start, while nothing else is stored."""
        count, start = rig.size(60, least=2) * BATCH, time.monotonic()
        for first in range(-count, 0, BATCH):
            await rig.client.enqueue_many(self.task, self.payloads(first), queue=self.queue)
        await ledger.reach(self.kind, count)
        return count / (time.monotonic() - start)

    async def fill(self, rig: Rig) -> None:
        async def enqueue(batch: int) -> None:
            await rig.client.enqueue_many(
                self.task, self.payloads(batch * BATCH), queue=self.queue, priority=priorities.get(batch, 0)
            )

        priorities = {stretch[0]: priority_of(index) for index, stretch in enumerate(self.stretches())}
        await rig.client.pause_queue(self.queue)
        # Batches of one priority are too far apart to be under way together, so their order is known.
        await each(enqueue, range(self.batches), at_once=3)

    async def drain(self, rig: Rig, usual: float) -> list[ledger.Entry]:
        skip, count = ledger.count(self.kind), self.drained_batches * BATCH
        async with rig.probed(f"Draining {count:,} {self.kind} jobs"):
            start = time.monotonic()
            await rig.client.resume_queue(self.queue)
            await ledger.reach(self.kind, skip + count)
            rate = count / (time.monotonic() - start)
            await rig.client.pause_queue(self.queue)
        rig.figure(f"Their rate, as a share of the usual {usual:,.0f} a second", rate / usual, least=0.5)
        return ledger.entries(self.kind, skip)


def priority_of(stretch: int) -> int:
    return 1 + stretch % PRIORITIES


def customer_of(number: int) -> int:
    """The same customers come round again, deep in the pile and at other priorities."""
    return number // tasks.JOBS_OF_A_CUSTOMER % 50_000


def _check_limits(started: list[ledger.Entry], order: list[int]) -> None:
    expect(max(entry.first for entry in started), tasks.PER_CUSTOMER, "the most at once for one customer")
    expect(max(entry.second for entry in started), tasks.ALL_CUSTOMERS, "the most at once for all")
    ran, due = defaultdict(list), defaultdict(list)
    for entry in started:
        ran[customer_of(entry.number)].append(entry.number)
    for number in order:
        due[customer_of(number)].append(number)
    for customer, numbers in due.items():
        both = min(len(numbers), len(ran[customer]))
        expect(ran[customer][:both], numbers[:both], f"the order of customer {customer}'s jobs")
    # A job may pass those that their key holds back, of which there are at most this many.
    held_back = tasks.ALL_CUSTOMERS * max(map(len, due.values()))
    position = {number: index for index, number in enumerate(order)}
    for index, entry in enumerate(started[: len(order)]):
        if position.get(entry.number, len(order)) > index + held_back:
            expect(entry.number, order[index], f"the job that started in place {index}")


async def _park(rig: Rig, numbers: range, keep_every: int = 1) -> list[str]:
    kept = []

    async def submit(number: int) -> None:
        run = await rig.client.submit(PARKED, {"number": number, "seconds": 0})
        if number % keep_every == 0:
            kept.append(run.id)

    for first in range(0, len(numbers), 100_000):
        await each(submit, numbers[first : first + 100_000], at_once=1000)
    return kept


async def _approval_rate(rig: Rig, ids: list[str]) -> float:
    total, start = ledger.count("work") + len(ids), time.monotonic()
    await each(lambda id: rig.client.run(id).approve("review"), ids)
    await ledger.reach("work", total)
    return len(ids) / (time.monotonic() - start)


async def backlog(rig: Rig) -> None:
    await rig.start()
    plain = Pile(tasks.instant, "plain", rig.size(5500, least=12), rig.size(300, least=6))
    limited = Pile(tasks.limited, "limited", rig.size(1000, least=6), rig.size(60, least=3))
    delayed, runs = rig.size(3500), rig.size(1_000_000, least=1000)
    jobs = (plain.batches + limited.batches + delayed) * BATCH

    async def delay(batch: int) -> None:
        await rig.client.enqueue_many(
            tasks.instant, [{"number": 0}] * BATCH, queue="later", delay=DAY + batch
        )

    async def keyed() -> str:
        return (await rig.client.enqueue(tasks.UNSERVED, queue="keyed", idempotency_key="once")).id

    usual_plain, usual_limited = await plain.usual_rate(rig), await limited.usual_rate(rig)
    usual_approvals = await _approval_rate(rig, await _park(rig, range(-rig.size(3000, least=200), 0)))
    keyed_id = await keyed()
    async with rig.probed(f"Storing {jobs:,} jobs and {runs:,} parked runs", room=False):
        start = time.monotonic()
        await plain.fill(rig)
        await limited.fill(rig)
        await each(delay, range(delayed - 1), at_once=3)
        rig.figure("Jobs stored a second", jobs / (time.monotonic() - start))
        start = time.monotonic()
        sample = await _park(rig, range(runs), keep_every=50)
        rig.figure("Runs parked a second", runs / (time.monotonic() - start))
    rig.figure("The first leader's peak, MB", rig.leader.peak_mb(), most=MOST_MB)

    await asyncio.sleep(3)  # for the checkpoint that follows a quiet moment
    before = rig.leader.cpu_seconds()
    await asyncio.sleep(IDLE_SECONDS)
    rig.figure("Idle, % of a core", 100 * (rig.leader.cpu_seconds() - before) / IDLE_SECONDS)
    # The last batch comes now, so that the leader dies with work in its journal.
    await delay(delayed)
    await rig.replace_leader(signal.SIGKILL)
    client = rig.client
    depths = {queue.name: (queue.pending, queue.scheduled) for queue in await client.list_queues()}
    for pile in (plain, limited):
        expect(depths[pile.queue], (pile.batches * BATCH, 0), f"the depth of {pile.queue}")
    expect(depths["later"], (0, delayed * BATCH), "the depth of the delayed queue")
    expect((await client.list_gates(include_total=True)).total, runs, "the waiting gates")
    expect(await keyed(), keyed_id, "the job that a repeated key gives")

    async def step_state(id: str) -> str:
        return (await client.run(id).get()).steps["review"].state

    before = rig.leader.peak_mb()
    async with rig.probed(f"One get() of each of {len(sample):,} parked runs"):
        expect(set(await each(step_state, sample, at_once=50)), {"waiting_approval"}, "the gates' states")
    rig.figure("MB that those reads added", rig.leader.peak_mb() - before)

    order = plain.claim_order()
    started = await plain.drain(rig, usual_plain)
    for index, (entry, number) in enumerate(zip(started, order, strict=False)):
        expect(entry.number, number, f"the job that started in place {index}")
    _check_limits(await limited.drain(rig, usual_limited), limited.claim_order())
    async with rig.probed(f"Approving {len(sample):,} parked runs", room=False):
        share = await _approval_rate(rig, sample) / usual_approvals
    rig.figure(f"Their rate, as a share of the usual {usual_approvals:,.0f} a second", share, least=0.5)
    expect((await client.list_gates(include_total=True)).total, runs - len(sample), "the gates left")
    rig.figure("The new leader's peak, MB", rig.leader.peak_mb(), most=MOST_MB)
