"""What the tests of the stores share."""

import subprocess
import sys
from contextlib import contextmanager

import anyio
import orjson
from callboard.persistence.schema import JOBS, TABLES
from callboard.persistence.store import Batch, Checkpoint, Query


def row(table, key, **cells):
    assert cells.keys() <= table.columns.keys()
    return [key, *(cells.get(name) for name in list(table.columns)[1:])]


def job(number, **cells):
    usual = {"state": "ready", "retries": 0, "tenant": "t", "queue": "q", "task": "add", "spec": [number]}
    return row(JOBS, f"{number:024x}", **usual | cells)


def puts(table, rows):
    return Checkpoint([(table, orjson.dumps(rows))])


async def contents(store):
    tables = {name: await store.select(Query(table)) for name, table in TABLES.items()}
    return tables | {"journal": await store.read_journal()}


class Leader:
    """Numbers a store's batches."""

    def __init__(self, store, epoch):
        assert epoch is not None
        self.store, self.epoch, self.number = store, epoch, 0

    @classmethod
    async def of(cls, store):
        return cls(store, await store.try_lead())

    def batch(self, content):
        self.number += 1
        return Batch(self.epoch, self.number, content)

    async def commit(self, content):
        await self.store.commit(self.batch(content))

    async def put(self, table, rows):
        await self.commit(puts(table, rows))

    async def delete(self, *queries):
        await self.commit(Checkpoint([], queries))


async def take_over(store):
    with anyio.fail_after(30):
        while (epoch := await store.try_lead()) is None:
            await anyio.sleep(0.02)
    return Leader(store, epoch)


_PRELUDE = """
import asyncio, os, signal, sys
from callboard.persistence.open import open_store
from callboard.persistence.schema import *
from callboard.persistence.store import *
location = sys.argv[1]
def say(*words): print(*words, flush=True)
"""


@contextmanager
def process(script, location):
    """Runs a script's `main` in another process, which is killed on the way out."""
    command = [sys.executable, "-c", f"{_PRELUDE}{script}\nasyncio.run(main())", str(location)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child
        finally:
            child.kill()


async def hear(child):
    return (await anyio.to_thread.run_sync(child.stdout.readline, abandon_on_cancel=True)).strip()
