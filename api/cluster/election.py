"""Makes an engine the leader of its store whenever it can be, and a follower otherwise."""

import asyncio
import logging
import time
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Final, Literal

import anyio

from ..actors.contract.service import Host, Service
from ..actors.leader.leader import Leader
from ..actors.leader.options import LeaderOptions
from ..actors.runtime.gc_tuning import relaxed_collector
from ..persistence.store import Deposed, StoreUnavailable
from ..transport.peers.handshake import LeaderRoute
from ..transport.rpc.retry import RepeatingHost
from ..workflow.errors import StoreError, Unavailable, first_cause
from .embedded_worker import EmbeddedWorker
from .follower import Follower
from .liveness import is_dead
from .store_location import CannotListen, StoreLocation
from .term import term

log = logging.getLogger("callboard.engine")

_POLL_EVERY: Final = 0.25
"""Seconds between checks of the store while the leader seems healthy."""
_SHORTEST_PAUSE: Final = 0.005
_LONGEST_PAUSE: Final = 0.1
_HOLD_BACK: Final = 1.0
"""For how long a process that has stepped down leaves the election to the others."""
_HEIRS_START: Final = 0.5
"""For how long the election is left to a follower that is preferred as leader."""
_PROMPT_TRY: Final = 1.4
"""A process whose tries to follow are further apart than this is busy, and may itself be why they fail."""
_WARNED_AFTER: Final = 6.0
_PATIENCE_FOR_RECOVERY: Final = 10
"""A leader that has no address yet may be reading a large store, and is given this many times as long."""
_GOODBYE_SECONDS: Final = 2.0


class _AnyLeader(RepeatingHost):
    """Sends each call to the current leader, which may be this process."""

    outage: str | None = None
    """Why the store is unreachable, if it is. A follower's calls to the leader may still be working."""

    def problem(self) -> str | None:
        return super().problem() or self.outage


class Election:
    def __init__(
        self, location: StoreLocation, options: LeaderOptions, tenant: str, tune_gc: bool, preferred: bool
    ) -> None:
        """A `preferred` process runs no code that would stall it, so the others let it lead."""
        self._preferred = preferred
        self._gc_tuning = relaxed_collector if tune_gc else nullcontext
        self._location = location
        self._options = replace(options, is_dead=partial(is_dead, folder=location.folder))
        self._tenant = tenant
        self._any_leader = _AnyLeader(self._current, location.patience)
        self.host: Host = self._any_leader
        self.service: Service = self.host.service(tenant)
        self.embedded: EmbeddedWorker | None = None
        self.leader: Leader | None = None
        self._follower: Follower | None = None

        self.has_role = asyncio.Event()
        """Set once it has first led or followed."""
        self.working = asyncio.Event()
        """The engine sets it to let schedules fire and the worker claim, in this role and every later one."""
        self._term_over = asyncio.Event()
        self._scope = anyio.CancelScope()
        self._leaving = False

        self._stands_from = 0.0
        self._why_no_leader = "there is no leader yet"
        self._no_leader_since = time.monotonic()
        self._awaits_recovery = False
        self._warned = False
        self._failed_tries = (0, 0.0, 0.0)
        """The epoch whose leader cannot be reached, and when the first and the last try failed."""

    @property
    def role(self) -> Literal["leader", "follower"] | None:
        return "leader" if self.leader else "follower" if self._follower else None

    def _current(self) -> Host:
        if self.leader is not None:
            return self.leader
        if self._follower is not None:
            return self._follower.host
        raise Unavailable(self._why_no_leader)

    def _route(self) -> LeaderRoute | None:
        follower = self._follower  # Read once, because the heartbeat thread calls this.
        return None if follower is None else follower.route

    async def run(self) -> None:
        """Returns after `leave`. Cancelling it has the same effect as a crash."""
        why = "the engine is closed"
        try:
            with self._scope:
                while not self._leaving:
                    epoch = await self._follow_until_elected()
                    try:
                        with self._gc_tuning():
                            await self._lead(epoch)
                    except Exception as fault:
                        await self._tolerate(first_cause(fault))
                        await self._pause()
            if self._follower is not None and self.embedded is not None and not self.embedded.unreported:
                with anyio.move_on_after(_GOODBYE_SECONDS), suppress(Unavailable):
                    await self._follower.host.work.detach(self.embedded.profile.id)
        except Exception as fault:
            why = f"the engine stopped: {fault}"
            raise
        finally:
            self._why_no_leader = why
            self._any_leader.close()
            await self._unfollow(self._why_no_leader, for_good=True)

    def leave(self) -> None:
        """Call it once the worker has drained."""
        self._leaving = True
        self._term_over.set()
        if self.leader is None:
            self._scope.cancel()

    # Leading

    async def _lead(self, epoch: int) -> None:
        location, passive, over = self._location, self._options.passive, asyncio.Event()
        self._term_over = over
        await self._unfollow("this process is taking over")
        async with term(location, epoch, self._options, self._preferred, over.set) as (leader, wind_up):
            with ExitStack() as duties:
                duties.callback(self._stop_leading)
                self.leader = leader
                # If this process leads until it closes, its calls are never repeated, and need no call ids.
                if not (location.networked or (passive and location.shared)):
                    self.host, self.service = leader, leader.service(self._tenant)
                self._took_role()
                await self.working.wait()
                if not passive:
                    leader.start_schedules()
                if self.embedded is not None:
                    duties.enter_context(self.embedded.working_for(leader.hub))
                await over.wait()
                await wind_up()
        if not self._leaving:
            await self._step_down()

    def _stop_leading(self) -> None:
        self.leader = None
        self.host, self.service = self._any_leader, self._any_leader.service(self._tenant)
        self._lost_role("this process no longer leads")
        if self._leaving or not self._location.shared:
            self._any_leader.close()

    async def _step_down(self) -> None:
        # Resigning opens the store again, and a server may be refusing log-ins just now.
        with suppress(StoreError if self._location.networked else StoreUnavailable):
            await self._location.resign()
        self._stands_from = time.monotonic() + _HOLD_BACK

    # Following

    async def _follow_until_elected(self) -> int:
        work: asyncio.Task[None] | None = None
        try:
            while True:
                try:
                    stands = time.monotonic() >= self._stands_from
                    if stands and (epoch := await self._location.store.try_lead()) is not None:
                        return epoch
                    await self._follow()
                except StoreUnavailable as fault:
                    self._any_leader.outage = str(fault)
                    await self._tolerate(fault)
                else:
                    self._any_leader.outage = None
                if work is None and self._follower is not None and self.embedded is not None:
                    work = asyncio.create_task(self._work_remotely(self.embedded), name="callboard.link")
                await self._pause()
                if work is not None and work.done():
                    work.result()
        finally:
            if work is not None:
                work.cancel()
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([work])

    async def _follow(self) -> None:
        if not self._location.shared:
            raise StoreError("another process leads this store: open it by its path or URL to follow that")
        leadership = await self._location.store.leader()
        if leadership is None or (self._follower and self._follower.epoch == leadership.epoch):
            return
        await self._unfollow("the leader has been replaced")
        self._awaits_recovery = leadership.address is None
        if self._awaits_recovery:
            self._why_no_leader = "another process is recovering the store, or copying it"
            return
        try:
            self._follower = await Follower.connect(
                self._location, leadership, self._options, self._preferred
            )
        except Unavailable as error:
            self._why_no_leader = str(error)
            self._note_failed_try(leadership.epoch)
        else:
            self._took_role()
            if self.embedded is not None:
                self.embedded.leader_changed()

    def _note_failed_try(self, epoch: int) -> None:
        now = time.monotonic()
        tried, first, last = self._failed_tries
        if tried != epoch or now - last > _PROMPT_TRY:
            first = now
        self._failed_tries = (epoch, first, now)
        self._location.cut_off = now - first > self._location.silence / 2

    async def _unfollow(self, why: str, for_good: bool = False) -> None:
        follower, self._follower = self._follower, None
        if follower is not None:
            self._lost_role(why)
            if self._options.passive:
                self._stands_from = time.monotonic() + _POLL_EVERY
            if follower.has_heir and not self._preferred:
                self._stands_from = max(self._stands_from, time.monotonic() + _HEIRS_START)
            await follower.close(for_good)

    async def _work_remotely(self, embedded: EmbeddedWorker) -> None:
        from ..transport.peers.client import open_leader_work

        await self.working.wait()
        await embedded.work_through(self._any_leader.work, partial(open_leader_work, self._route))

    # Between roles

    async def _tolerate(self, fault: Exception) -> None:
        """Raises `fault` unless trying again may help."""
        if not (self._location.shared and isinstance(fault, Deposed | StoreUnavailable | Unavailable)):
            raise fault
        if not self.has_role.is_set() and (isinstance(fault, CannotListen) or not self._location.networked):
            raise fault
        self._why_no_leader = str(fault)
        if isinstance(fault, Deposed):
            log.warning("This process no longer leads, and will follow: %s", fault)
        elif isinstance(fault, CannotListen):
            log.error("This process cannot lead: %s", fault)
            self._preferred = False
            await self._step_down()

    async def _pause(self) -> None:
        if self._follower is not None:
            await asyncio.wait([self._follower.gone], timeout=_POLL_EVERY)
            if self._follower.gone.done():
                await self._unfollow("the leader has gone")
            return
        waited = time.monotonic() - self._no_leader_since
        patience = self._location.patience * (_PATIENCE_FOR_RECOVERY if self._awaits_recovery else 1)
        if waited > patience and not self.has_role.is_set():
            raise Unavailable(self._why_no_leader)
        if waited > _WARNED_AFTER and not self._warned:
            self._warned = True
            log.warning("Waiting for a leader: %s", self._why_no_leader)
        await asyncio.sleep(min(max(waited / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE))

    def _took_role(self) -> None:
        if self.has_role.is_set():
            log.info("This process is now %s", "the leader" if self.leader else "a follower")
        self._warned, self._any_leader.outage = False, None
        self._location.cut_off = False
        self.has_role.set()
        self._any_leader.wake()

    def _lost_role(self, why: str) -> None:
        self._why_no_leader, self._no_leader_since = why, time.monotonic()
