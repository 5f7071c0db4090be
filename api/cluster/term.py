"""One epoch of leading: the actors, the listener, and the checks on followers and for a rival leader."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from math import inf

import anyio

from ..actors.leader.leader import Leader, lead
from ..actors.leader.options import LeaderOptions
from ..persistence.store import Deposed, Store
from ..transport.peers.handshake import Purpose
from ..transport.peers.listener import Listener
from ..workflow.errors import StoreError, Unavailable
from .roll_call import RollCall
from .store_location import StoreLocation


@asynccontextmanager
async def term(
    location: StoreLocation, epoch: int, options: LeaderOptions, preferred: bool, give_way: Callable[[], None]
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
                give_way=give_way,
                gives_way_to=_betters(location, options, preferred),
                retain=partial(_retain, leader, options),
            )
            after_the_actors.push_async_callback(listener.close)
            await store.publish(address.text())
            checks.start_soon(_await_rival, store, leader)
            if not options.passive:
                checks.start_soon(RollCall(leader, location, listener.lines).run)

            async def wind_up() -> None:
                listener.end_waits()
                await leader.flush()

            yield leader, wind_up
            checks.cancel_scope.cancel()


def _betters(location: StoreLocation, options: LeaderOptions, preferred: bool) -> list[Purpose]:
    """The followers for whom this leader steps down."""
    if options.passive:
        return [Purpose.FOLLOW, Purpose.FOLLOW_AS_HEIR]
    # A SQLite leader's own calls have no ids, so they could not be repeated on a successor.
    return [Purpose.FOLLOW_AS_HEIR] if location.networked and not preferred else []


def _retain(leader: Leader, options: LeaderOptions, of_followers: float) -> None:
    """The shortest retention period of all the open processes applies, whichever of them leads."""
    if not options.passive:
        shortest = min(options.retention or inf, of_followers)
        leader.hub.retention.change_period(None if shortest == inf else shortest)


async def _await_rival(store: Store, leader: Leader) -> None:
    try:
        await store.deposed()
    except StoreError as error:
        leader.hub.journal.stop(f"the engine stopped: {error}")  # So that waiting callers learn the cause.
        raise
    raise Deposed("another process has taken over the store, or the store has lost commits")
