"""Engines that share a store on the test's own loop."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import anyio
import pytest
from callboard import App, Context, Engine, Limits

PATIENCE = 40


async def until(condition, every=0.005):
    """For what happens in another process or engine, which has no event to offer."""
    with anyio.fail_after(PATIENCE):
        while not condition():
            await asyncio.sleep(every)


async def everything(list_page, **filters):
    items, cursor = [], None
    while True:
        page = await list_page(limit=100, cursor=cursor, **filters)
        items += page.items
        if (cursor := page.next_cursor) is None:
            return items


def endings(job):
    return [attempt.ending for attempt in job.attempts]


def hub_of(leader):
    return leader._leader.hub


def end_term(leader):
    leader._election._term_over.set()


def never_stand_for_election(engine):
    engine._election._stands_from = float("inf")


def progress_kept_by(engine):
    return engine._election.embedded._progress


class Holder:
    """An app whose task `hold` runs until it is released."""

    def __init__(self):
        self.app = App()
        self.starts = Counter()
        self.running = set()
        self.released = asyncio.Event()

        @self.app.task(name="hold", max_retries=0)
        async def hold(ctx: Context):
            self.starts[ctx.job_id] += 1
            self.running.add(ctx.job_id)
            try:
                await self.released.wait()
            finally:
                self.running.discard(ctx.job_id)

    async def hold(self, engine, queue="default"):
        job = await engine.enqueue("hold", queue=queue)
        await until(lambda: job.id in self.running)
        return job


@pytest.fixture
def through_a_follower(tmp_path):
    @asynccontextmanager
    async def way_in(app, limits=None, **options):
        store, limits = tmp_path / "store.db", limits or Limits()
        async with (
            Engine(store, limits=limits),
            Engine(store, app, limits=limits, drain_timeout=0, **options) as follower,
        ):
            assert follower.role == "follower"
            yield follower

    return way_in
