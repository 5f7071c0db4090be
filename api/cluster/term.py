"""One epoch of leading: the actors, the listener, and the checks for dead workers and a rival leader."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from math import inf
from typing import Final

import anyio

from ..actors.leader.leader import Leader, lead
from ..actors.leader.options import LeaderOptions
from ..persistence.store import Deposed, Store
from ..transport.peers.listener import Listener
from ..workflow.errors import Unavailable
from .store_location import StoreLocation

_CHECK_WORKERS_EVERY: Final = 0.25


@asynccontextmanager
async def term(
    location: StoreLocation, epoch: int, options: LeaderOptions, give_way: Callable[[], None]
) -> AsyncIterator[tuple[Leader, Callable[[], Awaitable[None]]]]:
    """Gives the leader, and what to await before a clean exit. If it is deposed, the block is cancelled."""
    store = location.store
    if not location.shared:
        async with lead(store, epoch, options) as leader:
            yield leader, leader.flush
        return

    async with AsyncExitStack() as after_the_actors:
        sock, address = await after_the_actors.enter_async_context(location.listening(epoch))
        async with lead(store, epoch, options) as leader, anyio.create_task_group() as checks:
            leadership = await store.leader()
            if leadership is None or leadership.epoch != epoch:
                raise Unavailable("the lead was lost during recovery")
            listener = Listener(
                sock,
                leadership.secret,
                leader,
                options.limits,
                location.certificate.context if location.certificate else None,
                give_way=give_way if options.passive else None,
                retain=partial(_retain, leader, options),
            )
            after_the_actors.push_async_callback(listener.close)
            await store.publish(address.text())
            checks.start_soon(_await_rival, store)
            if not options.passive:
                checks.start_soon(_detach_dead_workers, leader, options.is_dead)

            async def wind_up() -> None:
                listener.end_waits()
                await leader.flush()

            yield leader, wind_up
            checks.cancel_scope.cancel()


def _retain(leader: Leader, options: LeaderOptions, of_followers: float) -> None:
    """The shortest retention period of all the open processes applies, whichever of them leads."""
    if not options.passive:
        shortest = min(options.retention or inf, of_followers)
        leader.hub.retention.change_period(None if shortest == inf else shortest)


async def _await_rival(store: Store) -> None:
    await store.deposed()
    raise Deposed("another process has taken over the store, or the store has lost commits")


async def _detach_dead_workers(leader: Leader, is_dead: Callable[[str], bool]) -> None:
    hub = leader.hub
    while True:
        if not hub.leases.held and all(member.local for member in hub.workers.members.values()):
            hub.workers.joined.clear()
            await hub.workers.joined.wait()
        await asyncio.sleep(_CHECK_WORKERS_EVERY)
        holders = {job.holder for job, _, _ in hub.leases.held.values()}
        for worker_id in filter(is_dead, holders | hub.workers.members.keys()):
            with suppress(Unavailable):
                await leader.work.detach(worker_id, died=True)
