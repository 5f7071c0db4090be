"""An engine's place among the processes of its store: it leads whenever it can, and otherwise follows."""

import asyncio
import logging
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Final, Literal

import anyio

from ..actors.contract.service import Host, Service
from ..actors.leader.leader import Leader
from ..actors.leader.options import LeaderOptions
from ..persistence.store import Deposed, StoreUnavailable
from ..transport.peers.route import LeaderRoute
from ..transport.rpc.retry import RepeatingHost
from ..workflow.errors import StoreError, Unavailable, first_cause
from .embedded_worker import EmbeddedWorker
from .follower import Follower
from .liveness import is_dead
from .store_location import CannotListen, StoreLocation
from .term import term

log = logging.getLogger("callboard.engine")

_LOOK_EVERY: Final = 0.25
"""Seconds between looks at the store while the leader seems well."""
_SHORTEST_PAUSE: Final = 0.005
_LONGEST_PAUSE: Final = 0.1
_HOLD_BACK: Final = 1.0
"""For how long a process that has stepped down leaves the election to the others."""
_WARNED_AFTER: Final = 6.0
_PATIENCE_FOR_RECOVERY: Final = 10
"""A leader that has no address yet may be reading a large store, and is given this many times as long."""
_LAST_WORDS: Final = 2.0


class _AnyLeader(RepeatingHost):
    outage: str | None = None
    """Why the store could not be asked who leads, which a follower's own calls may not have shown yet."""

    def problem(self) -> str | None:
        return super().problem() or self.outage


class Election:
    def __init__(self, site: StoreLocation, options: LeaderOptions, tenant: str) -> None:
        self._site = site
        self._options = replace(options, is_dead=partial(is_dead, folder=site.folder))
        self._tenant = tenant
        self._any_leader = _AnyLeader(self._current, site.patience)
        self.host: Host = self._any_leader
        self.service: Service = self.host.service(tenant)
        self.crew: EmbeddedWorker | None = None
        self.leader: Leader | None = None
        self._following: Follower | None = None

        self.placed = asyncio.Event()
        """Set once it has first led or followed."""
        self.working = asyncio.Event()
        """The engine sets it to let schedules fire and the worker claim, in this role and every later one."""
        self._term_over = asyncio.Event()
        self._turns = anyio.CancelScope()
        self._leaving = False

        self._stands_from = 0.0
        self._why_adrift = "there is no leader yet"
        self._adrift_since = time.monotonic()
        self._awaits_recovery = False
        self._warned = False

    @property
    def role(self) -> Literal["leader", "follower"] | None:
        return "leader" if self.leader else "follower" if self._following else None

    def _current(self) -> Host:
        if self.leader is not None:
            return self.leader
        if self._following is not None:
            return self._following.host
        raise Unavailable(self._why_adrift)

    def _route(self) -> LeaderRoute | None:
        following = self._following  # Read once, because the heartbeat thread calls this.
        return None if following is None else following.route

    async def run(self) -> None:
        """Returns after `leave`. Being cancelled is as a crash."""
        try:
            with self._turns:
                while not self._leaving:
                    epoch = await self._follow_until_elected()
                    try:
                        await self._lead(epoch)
                    except Exception as fault:
                        await self._ride_out(first_cause(fault))
                        await self._pause()
            if self._following is not None and self.crew is not None and not self.crew.unreported:
                with anyio.move_on_after(_LAST_WORDS), suppress(Unavailable):
                    await self._following.host.work.detach(self.crew.profile.id)
        finally:
            self._why_adrift = "the engine is closed"
            self._any_leader.close()
            await self._unfollow(self._why_adrift)

    def leave(self) -> None:
        """For after the worker has drained."""
        self._leaving = True
        self._term_over.set()
        if self.leader is None:
            self._turns.cancel()

    # Leading

    async def _lead(self, epoch: int) -> None:
        site, passive, over = self._site, self._options.passive, asyncio.Event()
        self._term_over = over
        await self._unfollow("this process is taking over")
        async with term(site, epoch, self._options, give_way=over.set) as (leader, wind_up):
            with ExitStack() as duties:
                duties.callback(self._stop_leading)
                self.leader = leader
                # Where no call can outlive this term, none needs an id.
                if not (site.networked or (passive and site.shared)):
                    self.host, self.service = leader, leader.service(self._tenant)
                self._found_place()
                await self.working.wait()
                if not passive:
                    leader.start_schedules()
                if self.crew is not None:
                    duties.enter_context(self.crew.working_for(leader.hub))
                await over.wait()
                await wind_up()
        if not self._leaving:
            await self._step_down()

    def _stop_leading(self) -> None:
        self.leader = None
        self.host, self.service = self._any_leader, self._any_leader.service(self._tenant)
        self._lost_place("this process no longer leads")
        if self._leaving or not self._site.shared:
            self._any_leader.close()

    async def _step_down(self) -> None:
        # Resigning opens the store again, and a server may be refusing log-ins just now.
        with suppress(StoreError if self._site.networked else StoreUnavailable):
            await self._site.resign()
        self._stands_from = time.monotonic() + _HOLD_BACK

    # Following

    async def _follow_until_elected(self) -> int:
        work: asyncio.Task[None] | None = None
        try:
            while True:
                try:
                    stands = time.monotonic() >= self._stands_from
                    if stands and (epoch := await self._site.store.try_lead()) is not None:
                        return epoch
                    await self._follow()
                except StoreUnavailable as fault:
                    self._any_leader.outage = str(fault)
                    await self._ride_out(fault)
                else:
                    self._any_leader.outage = None
                if work is None and self._following is not None and self.crew is not None:
                    work = asyncio.create_task(self._work_remotely(self.crew), name="callboard.link")
                await self._pause()
                if work is not None and work.done():
                    work.result()
        finally:
            if work is not None:
                work.cancel()
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([work])

    async def _follow(self) -> None:
        if not self._site.shared:
            raise StoreError("another process leads this store: open it by its path or URL to follow that")
        leadership = await self._site.store.leader()
        if leadership is None or (self._following and self._following.epoch == leadership.epoch):
            return
        await self._unfollow("the leader has been replaced")
        self._awaits_recovery = leadership.address is None
        if self._awaits_recovery:
            self._why_adrift = "another process is recovering the store, or copying it"
            return
        try:
            self._following = await Follower.begin(self._site, leadership, self._options)
        except Unavailable as error:
            self._why_adrift = str(error)
        else:
            self._found_place()
            if self.crew is not None:
                self.crew.leader_changed()

    async def _unfollow(self, why: str) -> None:
        following, self._following = self._following, None
        if following is not None:
            self._lost_place(why)
            if self._options.passive:
                self._stands_from = time.monotonic() + _LOOK_EVERY
            await following.close()

    async def _work_remotely(self, crew: EmbeddedWorker) -> None:
        from ..transport.peers.client import work_along

        await self.working.wait()
        await crew.work_through(self._any_leader.work, partial(work_along, self._route))

    # Between roles

    async def _ride_out(self, fault: Exception) -> None:
        """Raises it unless trying again may help."""
        if not (self._site.shared and isinstance(fault, Deposed | StoreUnavailable | Unavailable)):
            raise fault
        if not self.placed.is_set() and (isinstance(fault, CannotListen) or not self._site.networked):
            raise fault
        self._why_adrift = str(fault)
        if isinstance(fault, Deposed):
            log.warning("This process no longer leads, and will follow: %s", fault)
        elif isinstance(fault, CannotListen):
            log.error("This process cannot lead: %s", fault)
            await self._step_down()

    async def _pause(self) -> None:
        if self._following is not None:
            await asyncio.wait([self._following.gone], timeout=_LOOK_EVERY)
            if self._following.gone.done():
                await self._unfollow("the leader has gone")
            return
        adrift = time.monotonic() - self._adrift_since
        patience = self._site.patience * (_PATIENCE_FOR_RECOVERY if self._awaits_recovery else 1)
        if adrift > patience and not self.placed.is_set():
            raise Unavailable(self._why_adrift)
        if adrift > _WARNED_AFTER and not self._warned:
            self._warned = True
            log.warning("Waiting for a leader: %s", self._why_adrift)
        await asyncio.sleep(min(max(adrift / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE))

    def _found_place(self) -> None:
        if self.placed.is_set():
            log.info("This process is now %s", "the leader" if self.leader else "a follower")
        self._warned, self._any_leader.outage = False, None
        self.placed.set()
        self._any_leader.wake()

    def _lost_place(self, why: str) -> None:
        self._why_adrift, self._adrift_since = why, time.monotonic()
