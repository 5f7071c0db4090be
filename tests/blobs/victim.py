"""Puts two values, refers to them, and sweeps one away. A forked child is killed at each point in turn.

It prints `point said...` for each, until a child has run to its end.
"""

import asyncio
import os
import signal
import sys
from importlib import import_module
from itertools import count

from callboard.persistence.blobs.folder import Folder
from callboard.persistence.blobs.table import ChunkTable
from callboard.persistence.sqlite.store import FileStore

from tests.blobs.rig import Site, content

KEPT, SWEPT = content(0), content(1, 1_100_000)


def kill_at(point, url, location):
    points = count()

    def passing():
        if next(points) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    async def with_points(chunks):
        async for chunk in chunks:
            yield chunk
            passing()

    def watch_store(kind, commit):
        async def watched(store, batch):
            await commit(store, batch)
            content = batch.content
            if (
                isinstance(content, bytes)
                or content.deletions
                or any("blob" in table.name for table, _ in content.puts)
            ):
                passing()

        kind.commit = watched

    def watch_place(kind, write, delete):
        async def watched_write(place, key, size, chunks):
            await write(place, key, size, with_points(chunks))
            passing()

        async def watched_delete(place, keys):
            await delete(place, keys)
            passing()

        kind.write, kind.delete = watched_write, watched_delete

    if url:
        place = import_module("callboard.persistence.blobs.bucket").Bucket
    elif "://" in location:
        place = ChunkTable
    else:
        place = Folder
        watch_place(ChunkTable, ChunkTable.write, ChunkTable.delete)
        watch_store(FileStore, FileStore.commit)  # The commits are the same whatever the place.
    watch_place(place, place.write, place.delete)


async def work(site):
    await site.start(retention=10)
    for data, word in ((KEPT, "kept"), (SWEPT, "swept")):
        job = await site.refer_to(await site.put(data))
        os.write(1, f" {word}".encode())
    await job.cancel()
    await site.outlast_grace()
    await site.stop()


def main(location, url):
    if "://" in location:
        import_module("callboard.persistence.postgres.store")
    for point in count():
        os.write(1, str(point).encode())
        if (pid := os.fork()) == 0:
            kill_at(point, url, location)
            asyncio.run(work(Site(f"{location}_{point}", url and f"{url}/{point}")))
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os.write(1, b"\n")
        if status != -signal.SIGKILL:
            sys.exit(status)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2] or None)
