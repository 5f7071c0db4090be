"""The store's only writer: group commit, who waits for which commit, and when memory may forget one.

Changes join the open batch. As soon as the last commit returns, that batch is sealed and committed, and
only then is anyone who waits on it released.
"""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final, TypeAlias

import anyio

from ...workflow.errors import OutcomeUnknown, Unavailable
from ...workflow.size_limits import MIB
from ...workflow.state.job import Job
from ...workflow.state.run import Run
from ..schema import Row, Table
from ..store import Batch, Checkpoint, Put, Query, Store, StoreUnavailable
from .checkpoints import CHECKPOINT_ROWS, CheckpointPolicy
from .dirty_set import Covered, DirtySet
from .encoding import Rows, fold
from .stall import StallAlarm

log = logging.getLogger("callboard.journal")

# Past either of these, new writes wait for the next batch.
BATCH_RECORDS: Final = 2048
BATCH_BYTES: Final = 8 * MIB

_ADMITTED_PER_BATCH: Final = 1024
_FIRST_RETRY_DELAY: Final = 0.02
_LONGEST_RETRY_DELAY: Final = 1.0

Waiter: TypeAlias = "asyncio.Future[None]"


def release(waiter: Waiter) -> None:
    if not waiter.done():
        waiter.set_result(None)


class Journal:
    def __init__(
        self,
        store: Store,
        epoch: int,
        *,
        before_seal: Callable[[], None],
        after_commit: Callable[[], None],
        evict: Callable[[Covered, int], None],
    ) -> None:
        """`before_seal` finishes the turns that belong in the batch. `evict` is given the changes that a
        checkpoint covers, and its batch's number, once memory may forget them."""
        self.store = store
        self._epoch = epoch
        self._before_seal = before_seal
        self._after_commit = after_commit
        self._evict = evict
        self._loop = asyncio.get_running_loop()

        self.number = 1
        """The open batch's."""
        self.committed = 0
        self.weight = 0
        """Bytes of users' values in the open batch. It starts above 0 when the journal is short of room."""
        self.problem: str | None = None
        """Why nothing can be committed."""
        self.stopped = False
        self.checkpoint_rows = CHECKPOINT_ROWS
        self.on_commit: Callable[[float], None] | None = None
        """Is told how many seconds each commit took."""
        self.on_stall: Callable[[], None] | None = None
        self._alarm = StallAlarm(self._stalled)

        self._jobs: list[Job] = []
        self._runs: list[Run] = []
        self._rows: Rows = {}
        self._deletions: list[Query] = []
        self._callbacks: list[Callable[[], None]] = []
        self._waiters: list[Waiter] = []
        self._sealed_waiters: list[Waiter] = []
        self._waiting_for_tables: list[Waiter] = []
        self._waiting_for_room: deque[Waiter] = deque()
        self._asleep: Waiter | None = None
        self._wanted = False

        self._changes = DirtySet()
        self._policy = CheckpointPolicy(self._changes)
        self._kept: deque[tuple[Covered, int]] = deque()
        """Checkpoints, committed or about to be, whose contents memory still has."""
        self._checkpointed = 0
        """The batch of the last checkpoint, full or partial, that was committed."""
        self._emptied = 0
        """The batch of the last full checkpoint that was sealed."""
        self._last_tidied = 0
        """What `_checkpointed` was at the last `tidy`."""
        self._evictable = 0
        """The batch of the last checkpoint that memory may forget, if no read has pinned it."""
        self._pins: Counter[int] = Counter()
        """Reads in flight, by what `_checkpointed` was when each began."""
        self._waiting_for_eviction: list[tuple[int, Waiter]] = []

    async def recover(self) -> None:
        """Brings the tables up to date with what the last leader journaled."""
        entries = await self.store.read_journal()
        if entries:
            puts: list[Put] = []
            for stretch in fold(entries):
                puts += stretch
                await asyncio.sleep(0)  # A lease on the store is renewed by this loop.
            await self.store.commit(Batch(self._epoch, self.number, Checkpoint(puts)))
            self.committed = self.number
            self.number += 1

    # Writing

    def wake(self) -> None:
        self._wanted = True
        if self._asleep is not None:
            release(self._asleep)
            self._asleep = None

    def touch_job(self, job: Job) -> None:
        if job.batch != self.number:
            job.batch = self.number
            self._jobs.append(job)

    def touch_run(self, run: Run) -> None:
        if run.batch != self.number:
            run.batch = self.number
            self._runs.append(run)

    def put(self, table: Table, row: Row) -> None:
        self._rows.setdefault(table, {})[row[0]] = row
        self._changes.next.rows.setdefault(table, {})[row[0]] = row

    def delete(self, *queries: Query) -> Waiter:
        """Joins the open batch at once. Is done when the rows are gone from the store and from memory."""
        self._deletions += queries
        self._policy.full_wanted = True
        waiter = self._new_waiter()
        self._waiting_for_eviction.append((self.number, waiter))
        self.wake()
        return waiter

    @property
    def full(self) -> bool:
        return self.weight >= BATCH_BYTES or len(self._jobs) + len(self._runs) >= BATCH_RECORDS

    async def admit(self) -> None:
        """Waits for room in the open batch, so callers cannot outrun the disk. Refuses if it is down."""
        join = self._waiting_for_room.append
        while self.problem is None and self.full:
            waiter = self._new_waiter()
            join(waiter)
            join = self._waiting_for_room.appendleft
            self.wake()
            await waiter
        if self.problem is not None:
            raise Unavailable(f"nothing was stored: {self.problem}")

    # Waiting

    def _new_waiter(self) -> Waiter:
        if self.stopped:
            raise Unavailable(self.problem)
        return self._loop.create_future()

    def after(self, callback: Callable[[], None]) -> None:
        """Calls back once everything so far is on disk. Whoever adds one sees to `wake`."""
        self._callbacks.append(callback)

    def release_after(self, waiters: list[Waiter]) -> None:
        self._waiters += waiters

    async def flushed(self, batch: int | None = None) -> None:
        """Returns once that batch, or else everything so far, is on disk, and this process still leads."""
        if batch is None:
            batch = self.number if self._dirty else self.number - 1
        # Only a commit that is still to be made can prove that this process leads: one that is in flight may
        # have landed before a takeover.
        if batch < self.number and (self.stopped or not self.store.is_leading()):
            raise Unavailable(self.problem or "this process no longer leads the store")
        if batch > self.committed:
            if self._alarm.stalled and not self.stopped:
                raise self.unknown_outcome()
            waiter = self._new_waiter()
            if batch == self.number:
                self._waiters.append(waiter)
                self.wake()
            else:
                self._sealed_waiters.append(waiter)
            await waiter

    async def checkpointed(self) -> None:
        """Returns once the tables hold every write that has been acknowledged."""
        if not self._tables_lag:
            return await self.flushed(self._emptied)
        if self.problem is not None:
            raise Unavailable(self.problem)
        self._policy.full_wanted = True
        self._waiting_for_tables.append(waiter := self._new_waiter())
        self.wake()
        await waiter

    def tidy(self) -> None:
        """Frees what it can, and has the rest checkpointed unless partial checkpoints are coming anyway."""
        self.evict_all()
        if self._checkpointed <= max(self._emptied, self._last_tidied):
            self._policy.full_wanted |= self._tables_lag
        self._last_tidied = self._checkpointed
        self.wake()

    @property
    def _tables_lag(self) -> bool:
        return bool(self._changes.journal_bytes or self._rows)

    @property
    def _dirty(self) -> bool:
        return bool(self._jobs or self._runs or self._rows or self._policy.full_wanted)

    @property
    def idle(self) -> bool:
        return self._asleep is not None

    @property
    def holds_anything(self) -> bool:
        """Whether a checkpoint and an eviction would free memory."""
        return bool(self._kept) or self._tables_lag

    # Reading what the tables may not have yet

    def recent(self, table: Table, key: object) -> Row | None:
        for covered in (self._changes.next, *[kept for kept, _ in reversed(self._kept)]):
            rows = covered.rows.get(table)
            if rows is not None and key in rows:
                return rows[key]
        return None

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Around a read of the tables: whatever that read might miss stays in memory, to be checked after."""
        pin = self._checkpointed
        self._pins[pin] += 1
        try:
            yield
        finally:
            self._pins[pin] -= 1
            if not self._pins[pin]:
                del self._pins[pin]
                self._evict_what_may_go()

    def evict_all(self) -> None:
        self._evictable = self._checkpointed
        self._evict_what_may_go()

    def _evict_what_may_go(self) -> None:
        last = min(self._evictable, min(self._pins, default=self._evictable))
        while self._kept and self._kept[0][1] <= last:
            self._evict(*self._kept.popleft())
        while self._waiting_for_eviction and self._waiting_for_eviction[0][0] <= last:
            release(self._waiting_for_eviction.pop(0)[1])

    # Committing

    async def run(self) -> None:
        """Commits until it is cancelled, or the store says that it never can."""
        try:
            while True:
                if not self._wanted:
                    self._asleep = self._loop.create_future()
                    await self._asleep
                await self._cycle()
        except Exception as error:
            self.stop(f"the engine stopped: {error}")
            raise
        finally:
            self.stop("the engine is closed")

    async def _cycle(self) -> None:
        self._before_seal()
        callbacks, self._callbacks = self._callbacks, []
        self._sealed_waiters, self._waiters = self._waiters, []
        batch = self._seal() if self._dirty else None
        self._wanted = self._policy.full_wanted
        self.weight = max(BATCH_BYTES - self._policy.room, 0)
        for _ in range(min(len(self._waiting_for_room), _ADMITTED_PER_BATCH)):
            release(self._waiting_for_room.popleft())
            self._wanted = True
        if batch is None:
            await asyncio.sleep(0)
        else:
            await self._commit(batch)
        waiters, self._sealed_waiters = self._sealed_waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
        for callback in callbacks:
            callback()
        self._after_commit()

    def _seal(self) -> Batch:
        changes = self._changes
        content = self._policy.content(
            self._jobs, self._runs, self._rows, self._deletions, self.checkpoint_rows
        )
        if isinstance(content, Checkpoint):
            self._kept.append((changes.next, self.number))
            changes.next = Covered()
            if content.entry is None:
                self._emptied, self._deletions = self.number, []
                self._sealed_waiters += self._waiting_for_tables
                self._waiting_for_tables = []
        self._jobs, self._runs, self._rows = [], [], {}
        self.number += 1
        return Batch(self._epoch, self.number - 1, content, changes.next.puts)

    async def _commit(self, batch: Batch) -> None:
        began, delay = self._loop.time(), _FIRST_RETRY_DELAY
        self._alarm.commit_began(batch.number)
        while True:
            try:
                await self.store.commit(batch)
                break
            except StoreUnavailable as error:
                if self.problem is None:
                    log.error("Cannot commit, and will keep trying: %s", error)
                self.problem = str(error)
                while self._waiting_for_room:
                    release(self._waiting_for_room.popleft())
            await anyio.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY_DELAY)
        self._alarm.commit_ended()
        if self.problem is not None and not self.stopped:
            log.warning("The store takes commits again")
            self.problem = None
        self.committed = batch.number
        if self.on_commit is not None:
            self.on_commit(self._loop.time() - began)
        if isinstance(batch.content, Checkpoint):
            self._kept[-1][0].drop_facts()
            # Work that has just finished is the likeliest to be read, so it stays for one more checkpoint.
            self._evictable = batch.number if batch.content.deletions else self._checkpointed
            self._checkpointed = batch.number
            self._evict_what_may_go()

    def _stalled(self, problem: str) -> None:
        """The batch is not given up: memory already holds its changes."""
        if self.problem is None:
            self.problem = problem
            log.error("Still waiting: %s", self.problem)
        self._turn_away()
        if self.on_stall is not None:
            self.on_stall()

    def unknown_outcome(self) -> OutcomeUnknown:
        return OutcomeUnknown(f"the call may or may not have been stored: {self.problem}")

    def stop(self, why: str) -> None:
        if self.stopped:
            return
        self.stopped = True
        self.problem = why
        self._alarm.stop()
        self._turn_away(*[waiter for _, waiter in self._waiting_for_eviction])

    def _turn_away(self, *others: Waiter) -> None:
        while self._waiting_for_room:
            release(self._waiting_for_room.popleft())
        for waiter in (*self._sealed_waiters, *self._waiters, *self._waiting_for_tables, *others):
            if not waiter.done():
                waiter.set_exception(self.unknown_outcome())
