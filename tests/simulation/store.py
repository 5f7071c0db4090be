"""The one disk that every leader shares, and each leader's unreliable way to it."""

import asyncio
from functools import cache, partial

import apsw
from callboard.persistence.blobs.place import Home
from callboard.persistence.blobs.table import ChunkTable
from callboard.persistence.schema import TABLES
from callboard.persistence.sqlite import rows as sqlite_rows
from callboard.persistence.sqlite.database import Database
from callboard.persistence.store import Checkpoint, Deposed, Leadership, Query, StoreUnavailable

from tests.model.checkers import is_still_loading, live_picture

INJECTED_CAUSES = ("the read failed", "the disk is full", "the connection was lost", "no longer leads")


@cache
def _shared_database():
    """Preparing its statements again would be a quarter of the cost of a seed."""
    database = Database(apsw.Connection(":memory:", statementcachesize=512), "the simulated disk")
    database.connection.config(apsw.SQLITE_DBCONFIG_ENABLE_QPSG, 1)  # No new plan for each new LIMIT.
    database.connection.execute("PRAGMA temp_store = MEMORY")
    database.create_if_empty()
    return database


class Disk:
    """SQLite in memory, with calls that take no time. It tells the record of each batch."""

    def __init__(self, dice, record, large_values):
        self._database = _shared_database()
        names = (*TABLES, "journal", "blob_chunks", "counts")
        self._database.connection.execute(";".join(f"DELETE FROM {name}" for name in names))
        self._database.mark(0)
        self._dice, self._record, self._large_values = dice, record, large_values
        self.epoch = 0
        self.down_until = 0
        self._last = None
        self._has_entries = False

    def begin_epoch(self):
        self.epoch = self._database.begin_epoch()
        return self.epoch

    def image(self):
        return self._database.connection.serialize("main")

    def entries(self):
        return self._database.read_journal()

    def query(self, function, *arguments):
        return function(self._database.connection, *arguments)

    def rows(self, name, columns=None):
        return self.query(sqlite_rows.select, Query(TABLES[name], columns=columns))

    def bytes_under(self, key):
        statement = "SELECT data FROM blob_chunks WHERE id > ? AND id < ? ORDER BY id"
        return b"".join(
            data for (data,) in self._database.connection.execute(statement, (f"{key}:", f"{key};"))
        )

    def chunk_keys(self):
        return {
            id.rpartition(":")[0] for (id,) in self._database.connection.execute("SELECT id FROM blob_chunks")
        }

    def run_on_chunks(self, statement, values):
        answer = self._database.connection.execute(statement, values).get
        if statement.startswith("DELETE"):
            self._large_values.deleted([])
        for chunk_id in values[::2] if statement.startswith("INSERT") else ():
            self._large_values.wrote(chunk_id)
        return answer

    def write(self, batch):
        self._database.run(self._database.commit, batch)
        assert batch.epoch == self.epoch, f"deposed: epoch {batch.epoch} wrote in epoch {self.epoch}"
        if batch is self._last:
            return
        self._last = batch
        is_checkpoint = isinstance(batch.content, Checkpoint) and batch.content.entry is None
        self._dice.counts["partial checkpoints"] += isinstance(batch.content, Checkpoint) - is_checkpoint
        assert is_checkpoint or batch.number > 1 or not self._has_entries, "nothing lost: no recovery"
        self._has_entries = not is_checkpoint
        self._dice.counts["commits"] += 1
        self._large_values.stored(self._record.take(batch))
        if is_checkpoint:
            blobs = self._record.rows["blobs"]
            had_blobs = list(blobs)
            for name in dict.fromkeys(query.table.name for query in batch.content.deletions):
                self._record.take_deletions(name, {id for (id,) in self.rows(name, ["id"])})
            if swept := [name for name in had_blobs if name not in blobs]:
                self._large_values.deleted(swept)
            if batch.number == 1 or self._dice.chance(0.03):
                self._record.audit(self.rows)
        elif batch.ahead and self._dice.chance(0.7):
            self._dice.counts["puts ahead of a checkpoint"] += 1
            self._database.work_ahead(batch)


class FaultyStore:
    """The part of `Store` that a leader uses."""

    def __init__(self, world, term):
        self._world, self._term = world, term
        self._dice, self._disk, self._loop = world.dice, world.disk, world.loop
        self.epoch = self._disk.begin_epoch()
        self.lapsed_until = 0
        self._last_batch = None

    def is_leading(self):
        return self.epoch == self._disk.epoch and self._loop.time() >= self.lapsed_until

    def _delay(self, fault):
        dice = self._dice
        return dice.uniform(0, 3) * dice.random() if dice.strikes(fault) else dice.span(self._world.latency)

    async def _crash_if(self, *faults):
        term = self._term
        in_recovery = ("crash in recovery",) if term.leader is None else ()
        if not term.dead and any(map(self._dice.strikes, in_recovery + faults)):
            term.crash()
        if term.dead:
            await self._loop.create_future()

    async def leader(self):
        return await self._read(lambda: Leadership(self._disk.epoch, None, ""))

    async def read_journal(self):
        return await self._read(self._disk.entries)

    async def select(self, query):
        return await self._read(self._disk.query, sqlite_rows.select, query)

    async def count(self, query, by=(), total=None):
        return await self._read(self._disk.query, sqlite_rows.count, query, by, total)

    async def blob_home(self):
        return Home(
            "simulated", ChunkTable(partial(self._read, self._disk.run_on_chunks), self._write_chunks)
        )

    async def _write_chunks(self, statement, values):
        """Unlike a commit, it is not refused to a leader that has been replaced."""
        await self._crash_if("crash in a write of bytes")
        if self._loop.time() < self._disk.down_until:
            raise StoreUnavailable("the disk is full")
        delay = self._delay("slow commit")
        self._loop.call_later(delay, self._disk.run_on_chunks, statement, values)
        await asyncio.sleep(2 * delay + 1e-6)
        await self._crash_if("crash in a write of bytes")
        if self._dice.strikes("commit stored but reported failed"):
            raise StoreUnavailable("the connection was lost")

    async def _read(self, function, *arguments):
        await self._crash_if()
        if self._dice.strikes("failed read"):
            raise StoreUnavailable("the read failed")
        # It sees the disk as it is at one end or the other of the time that it takes.
        delay, sees_first = self._delay("slow read"), self._dice.chance(0.6)
        rows = function(*arguments) if sees_first else None
        await asyncio.sleep(delay)
        return rows if sees_first else function(*arguments)

    async def commit(self, batch):
        dice, disk, world = self._dice, self._disk, self._world
        in_checkpoint = ("crash in a checkpoint",) if isinstance(batch.content, Checkpoint) else ()
        await self._crash_if("crash before a commit", *in_checkpoint)
        # Memory matches the batch only now, as it is sealed.
        is_new, self._last_batch = batch is not self._last_batch, batch
        memory = self._memory() if is_new and self._term.leader and dice.chance(0.002) else None
        if dice.strikes("store outage"):
            disk.down_until = self._loop.time() + dice.uniform(0, 4)
        if self._loop.time() < disk.down_until:
            raise StoreUnavailable("the disk is full")

        # A write that has been sent lands even if its sender dies.
        landed = self._loop.create_future()
        self._loop.call_later(self._delay("slow commit"), self._land, batch, memory, landed)
        if not await landed:
            raise Deposed("another process has taken over the store")
        await self._crash_if("crash after a commit", *in_checkpoint)
        await asyncio.sleep(self._delay("slow commit") if world.latency else 0)
        if dice.strikes("commit stored but reported failed"):
            raise StoreUnavailable("the connection was lost")

    def _memory(self):
        hub = self._term.leader.hub
        if is_still_loading(hub):
            return None
        # The comparison knows of no context but a run's, and a replayed dead letter has its own.
        if not any(job.context is not None and job.run_id is None for job in hub.jobs.values()):
            return live_picture(hub)

    def _land(self, batch, memory, landed):
        try:
            self._disk.write(batch)
        except Deposed:
            self._dice.count("commits refused to an old leader")
            stored = False
        else:
            stored = True
            if memory is not None:
                self._world.snapshots.append((memory, self._disk.image()))
        if not landed.done():
            landed.set_result(stored)
