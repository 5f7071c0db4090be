"""How a leader tells a busy engine from a dead one, without asking the engine's own Python to answer.

The witnesses are the kernel's: a pid or a file lock on this machine, the follower's silent line to this
leader, and its idle connection to PostgreSQL. Where none of them can say, the job's lease decides.
"""

import asyncio
from contextlib import suppress
from typing import Final

from ..actors.leader.leader import Leader
from ..actors.queues.worker_registry import ENGINE_PREFIX
from ..actors.service.workers import vouch_for
from ..transport.peers.listener import Line
from ..workflow.errors import StoreError, Unavailable
from .liveness import is_alive, is_dead
from .store_location import StoreLocation

_EVERY: Final = 0.25
_VOUCHED_FOR: Final = 1.0


class RollCall:
    def __init__(self, leader: Leader, location: StoreLocation, lines: dict[str, Line]) -> None:
        """`lines` is the listener's, by engine."""
        self._leader = leader
        self._hub = leader.hub
        self._folder = location.folder
        self._presence = location.presence
        self._lines = lines
        self._marked: set[str] = set()
        self._alive: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        hub = self._hub
        try:
            while True:
                hub.workers.joined.clear()
                await self._call(engines := self._engines())
                await asyncio.sleep(_EVERY)
                if not engines:
                    await hub.workers.joined.wait()
        finally:
            if self._timer is not None:
                self._timer.cancel()

    def _engines(self) -> set[str]:
        """The other engines that have something to lose."""
        hub = self._hub
        ids = {job.holder for job, _, _ in hub.leases.held.values()}
        ids.update(entry.straggler.holder for entry in hub.stragglers.held.values())
        ids.update(hub.workers.members)
        if hub.workers.local is not None:
            ids.discard(hub.workers.local.id)
        return {id for id in ids if id.startswith(ENGINE_PREFIX)}

    async def _call(self, engines: set[str]) -> None:
        lines = self._lines
        for id in [id for id, line in lines.items() if line != "open" and id not in engines]:
            del lines[id]
        dead = {id for id in engines if is_dead(id, self._folder)}
        unseen = {id for id in engines - dead if lines.get(id) != "open"}
        self._alive = (engines - dead - unseen) | (unseen & self._alive)
        if self._timer is None:
            self._vouch()
        if self._presence is None:
            self._marked = {id for id in unseen if is_alive(id, self._folder)}
        elif unseen:
            with suppress(StoreError):
                self._marked = await self._presence.marked(unseen)
        for id in unseen:
            line, marked = lines.get(id), id in self._marked
            # One that reaches the database but not this leader can report nothing.
            if line == "open" or (marked and line != "silent"):
                self._alive.add(id)
            else:
                self._alive.discard(id)
                if line == "hung up":
                    dead.add(id)
        for id in dead:
            with suppress(Unavailable):
                await self._leader.work.detach(id, died=True)

    def _vouch(self) -> None:
        """From a timer, which after a stall of this process runs before the leases' own, as no task would."""
        for id in self._alive:
            vouch_for(self._hub, id, _VOUCHED_FOR)
        self._timer = asyncio.get_running_loop().call_later(_EVERY, self._vouch) if self._alive else None
