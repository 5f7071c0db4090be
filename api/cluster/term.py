"""One epoch of leading: the actors, the door for followers, and the watch for dead ones and for a rival."""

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

_ROLL_CALL_EVERY: Final = 0.25


@asynccontextmanager
async def term(
    site: StoreLocation, epoch: int, options: LeaderOptions, give_way: Callable[[], None]
) -> AsyncIterator[tuple[Leader, Callable[[], Awaitable[None]]]]:
    """Gives the leader, and what to await before a clean exit. If it is deposed, the block is cancelled."""
    store = site.store
    if not site.shared:
        async with lead(store, epoch, options) as leader:
            yield leader, leader.flush
        return

    async with AsyncExitStack() as after_the_actors:
        listener, address = await after_the_actors.enter_async_context(site.listening(epoch))
        async with lead(store, epoch, options) as leader, anyio.create_task_group() as chores:
            leadership = await store.leader()
            if leadership is None or leadership.epoch != epoch:
                raise Unavailable("the lead was lost during recovery")
            door = Listener(
                listener,
                leadership.secret,
                leader,
                options.limits,
                site.certificate.context if site.certificate else None,
                give_way=give_way if options.passive else None,
                retain=partial(_retain, leader, options),
            )
            after_the_actors.push_async_callback(_close, door)
            await store.publish(address.text())
            chores.start_soon(_await_rival, store)
            if not options.passive:
                chores.start_soon(_call_the_roll, leader, options.is_dead)

            async def wind_up() -> None:
                door.end_waits()
                await leader.flush()

            yield leader, wind_up
            chores.cancel_scope.cancel()


async def _close(door: Listener) -> None:
    with anyio.CancelScope(shield=True):
        await door.close()


def _retain(leader: Leader, options: LeaderOptions, of_followers: float) -> None:
    """Each open process's period is kept to, so the shortest decides, whoever leads."""
    if not options.passive:
        shortest = min(options.retention or inf, of_followers)
        leader.hub.retention.change_period(None if shortest == inf else shortest)


async def _await_rival(store: Store) -> None:
    await store.deposed()
    raise Deposed("another process has taken over the store, or the store has lost commits")


async def _call_the_roll(leader: Leader, is_dead: Callable[[str], bool]) -> None:
    hub = leader.hub
    while True:
        if not hub.leases.held and all(member.local for member in hub.workers.members.values()):
            hub.workers.joined.clear()
            await hub.workers.joined.wait()
        await asyncio.sleep(_ROLL_CALL_EVERY)
        holders = {job.holder for job, _, _ in hub.leases.held.values()}
        for worker_id in filter(is_dead, holders | hub.workers.members.keys()):
            with suppress(Unavailable):
                await leader.work.detach(worker_id, died=True)
