"""An engine on a clock that the test moves, and a direct view of the bytes that its store holds."""

from pathlib import Path
from random import Random

from callboard import Engine
from callboard.actors.blobs.keeper import GRACE
from callboard.persistence.schema import BLOB_TOMBSTONES, BLOB_USES, BLOBS
from callboard.persistence.store import Query
from callboard.workflow.blobs.names import link

from tests.actors.leader_rig import START, until
from tests.actors.worker_rig import HandClock

TENANT = "default"
LONG = 2_500_000
"""Bytes: several chunks."""
MEDIUM = 300_000
"""One chunk, but too long for SQLite to keep in its table."""


def content(seed, size=30_000):
    return Random(seed).randbytes(size)


def objects(url):
    from obstore.store import S3Store

    return S3Store.from_url(url)


class Site:
    def __init__(self, location, url=None):
        self.location, self.url = location, url
        self.clock = HandClock()
        self.clock.time = START
        self.engine = None

    async def start(self, app=None, **options):
        await self.stop()
        options = {"blobs": self.url, "clock": self.clock, "drain_timeout": 0, **options}
        self.engine = Engine(self.location, app, **options)
        await self.engine.start()
        self.hub = self.engine._leader.hub
        await self.settle()
        return self

    async def stop(self):
        if self.engine is not None:
            await self.engine.close()

    async def settle(self):
        await until(lambda: self.hub.idle)

    async def advance(self, seconds):
        """Then long enough for work to leave memory, and for the sweep that this plans."""
        for step in (2, 2, 2, seconds, 61):
            self.clock.advance(step)
            await self.settle()

    async def outlast_grace(self):
        """Twice, since a blob's grace period starts again when a sweep finds its last reference gone."""
        for _ in range(2):
            await self.advance(GRACE)

    async def put(self, data, tenant=TENANT):
        return await self.engine.host.blobs.put(tenant, data)

    async def get(self, name, tenant=TENANT):
        return await self.engine.host.blobs.get(tenant, name)

    async def refer_to(self, name):
        """From a job that nobody runs."""
        return await self.engine.enqueue("idle", {"value": link(name)})

    async def rows(self, table=BLOBS):
        await self.hub.journal.checkpointed()
        return await self.hub.reader.records(Query(table))

    async def _sql(self, statement, *values):
        return await (await self.hub.journal.store.blob_home()).table._write(statement, values)

    def files(self):
        return [path for path in Path(f"{self.location}-blobs").rglob("*") if path.is_file()]

    async def held(self):
        """The bytes in all its places, whatever the rows say."""
        total = await self._sql("SELECT sum(length(data)) FROM blob_chunks") or 0
        if "://" not in self.location:
            total += sum(path.stat().st_size for path in self.files())
        if self.url:
            total += sum(each["size"] for each in await objects(self.url).list_async().collect_async())
        return total

    async def is_bare(self):
        rows = [row for table in (BLOBS, BLOB_USES, BLOB_TOMBSTONES) for row in await self.rows(table)]
        return (rows, await self.held()) == ([], 0)

    async def replace(self, name, data):
        """Behind the engine's back. None deletes the bytes."""
        (row,) = [row for row in await self.rows() if row.id == name]
        place = (await self.hub.blobs.places())[row.place]
        await place.delete([row.key])
        self.hub.blobs.recent.clear()

        async def chunks():
            for start in range(0, len(data), 1 << 20):
                yield data[start : start + (1 << 20)]

        if data is not None:
            await place.write(row.key, len(data), chunks())
