"""A real Worker between a link that records and a clock that the test moves."""

import asyncio
import itertools
from collections import defaultdict
from contextlib import asynccontextmanager

from callboard.actors.contract.delivery import Delivery
from callboard.actors.tasks.task import Task
from callboard.actors.worker.worker import Worker
from callboard.workflow.blobs.names import blob_name, missing
from callboard.workflow.size_limits import DEFAULT_LIMITS
from callboard.workflow.values.codec import decode, encode
from callboard.workflow.values.loading import load


class HandAlarm:
    def __init__(self, clock, at, callback):
        self.clock, self.at, self.callback = clock, at, callback

    def cancel(self):
        self.clock.alarms.discard(self)


class HandClock:
    def __init__(self):
        self.time = 0.0
        self.alarms = set()
        self.alarms_set = 0

    def monotonic(self):
        return self.time

    now = monotonic

    def call_later(self, delay, callback):
        alarm = HandAlarm(self, self.time + delay, callback)
        self.alarms.add(alarm)
        self.alarms_set += 1
        return alarm

    def advance(self, seconds):
        end = self.time + seconds
        while due := [alarm for alarm in self.alarms if alarm.at <= end]:
            alarm = min(due, key=lambda each: each.at)
            alarm.cancel()
            self.time = max(self.time, alarm.at)
            alarm.callback()
        self.time = end


class Rig:
    def __init__(self, handlers, concurrency):
        tasks = [each if isinstance(each, Task) else Task(each) for each in handlers]
        self.first = tasks[0].name
        self.clock = HandClock()
        self.heard = []
        self.outcomes = []
        self.enqueued = []
        self.enqueue_error = None
        self._numbers = itertools.count(1)
        self._reports = defaultdict(asyncio.Future)
        self._progress = defaultdict(asyncio.Future)
        by_name = {task.name: task for task in tasks}
        self.blobs = {}
        self.blobs_read = []
        self.worker = Worker(
            by_name,
            self,
            concurrency=concurrency,
            clock=self.clock,
            limits=DEFAULT_LIMITS,
            blobs=lambda: self,
        )

    async def put(self, tenant, data):
        self.blobs[name := blob_name(tenant, data)] = data
        return name

    async def get(self, tenant, name):
        self.blobs_read.append(name)
        if name not in self.blobs:
            raise missing(name)
        return self.blobs[name]

    def report(self, outcome):
        self.heard.append(outcome.ending)
        self.outcomes.append(outcome)
        self._reports[outcome.job_id].set_result(outcome)  # Raises at a second report.

    def progress(self, job_id, token, value):
        self.heard.append(decode(value))
        if not self._progress[job_id].done():
            self._progress[job_id].set_result(decode(value))

    async def enqueue(self, tenant, jobs):
        await turns()
        if self.enqueue_error:
            raise self.enqueue_error
        self.heard.append("enqueued")
        self.enqueued += [(tenant, job) for job in jobs]
        return [f"new-{len(self.enqueued)}"]

    def delivery(self, task=None, *, payload=None, context=None, **fields):
        for name in {"args", "leading", "last_progress", "metadata"} & fields.keys():
            fields[name] = encode(fields[name], name)
        defaults = {
            **dict.fromkeys(("args", "leading", "run_id", "step", "last_progress")),
            "job_id": f"job-{next(self._numbers)}",
            "token": 1,
            "task": task or self.first,
            "tenant": "acme",
            "queue": "default",
            "attempt": 1,
            "last_attempt": False,
            "timeout": 10,
            "idempotency_key": "key",
            "payload": encode(payload or {}, "payload"),
            "context": context and {name: encode(value, name) for name, value in context.items()},
            "metadata": "{}",
        }
        return Delivery(**defaults | fields)

    def start(self, task=None, **fields):
        delivery = self.delivery(task, **fields)
        self.worker.deliver([delivery])
        return delivery.job_id

    async def outcome(self, job_id):
        return await asyncio.wait_for(self._reports[job_id], 30)

    async def first_progress(self, job_id):
        return await asyncio.wait_for(self._progress[job_id], 30)

    async def attempt(self, task=None, **fields):
        return await self.outcome(self.start(task, **fields))

    async def result(self, task=None, **fields):
        outcome = await self.attempt(task, **fields)
        assert outcome.ending == "completed", outcome
        return load(outcome.result, lambda names: [self.blobs[name] for name in names])


@asynccontextmanager
async def working(*handlers, concurrency=100):
    rig = Rig(handlers, concurrency)
    rig.run = asyncio.create_task(rig.worker.run())
    await asyncio.sleep(0)
    try:
        yield rig
    finally:
        await rig.worker.drain(0)
        if not rig.run.done():
            await rig.run


async def attempt(handler, **fields):
    async with working(handler) as rig:
        return await rig.attempt(**fields)


async def result(handler, **fields):
    async with working(handler) as rig:
        return await rig.result(**fields)


async def turns():
    for _ in range(10):
        await asyncio.sleep(0)
