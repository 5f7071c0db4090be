"""What a case is handed: a store, the nodes on it, and a list for its figures."""

import asyncio
import math
import secrets
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
import asyncpg
from callboard import Client
from callboard.persistence.open import open_store

from ..features.workloads import expect
from ..targets import Target
from . import ledger, tasks, turns
from .nodes import Node

APP = f"{tasks.__name__}:app"
SLOTS = 100
MOST_PROBE_MS = 100
MOST_TURN_MS = 50
MOST_MB = 400
MOST_TAKEOVER_SECONDS = 2
_SHORTEST_WATCH = 2.0
"""Enough for a hundred probes."""


def percentile(values: Sequence[float], percent: int) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


async def each(call: Callable[[Any], Awaitable[Any]], items: Iterable[Any], at_once: int = 500) -> list[Any]:
    """Keeps that many calls under way, and gives their results in order."""
    results, numbered = {}, enumerate(items)

    async def caller() -> None:
        for index, item in numbered:
            results[index] = await call(item)

    await asyncio.gather(*(caller() for _ in range(at_once)))
    return [results[index] for index in range(len(results))]


class Rig:
    """A leader that runs the app, and a standby that runs nothing and takes over if it gets the chance."""

    def __init__(self, folder: Path, postgres_url: str | None, scale: float, stack: AsyncExitStack) -> None:
        self.figures: list[Target] = []
        self.scale = scale
        self._files = folder / "store"
        self._files.mkdir()
        self._postgres_url = postgres_url
        self.store = postgres_url or str(self._files / "callboard.db")
        self._stack = stack
        self._key, self._other_key, self._worker_token = (secrets.token_hex() for _ in range(3))
        self._embedded = False

    def size(self, full: int, least: int = 1) -> int:
        return max(least, round(full * self.scale))

    def figure(self, what: str, value: float, least: float | None = None, most: float | None = None) -> None:
        self.figures.append(Target(what, value, least, most))

    async def start(self, *options: str, embedded: bool = False, standby_works: bool = False) -> None:
        self._embedded = embedded
        self.leader = await self._node(True, *options)
        self._standby = await self._node(standby_works)
        self.client = await self._connect(self.leader)
        self._observer = await open_store(self.store)  # only the store tells of every election, as it happens
        self._stack.push_async_callback(self._observer.close)
        self._expected_epoch = await self._epoch()

    async def _process(self, *arguments: str, ready: str, **variables: str) -> Node:
        node = await Node.start(*arguments, ready=ready, **variables)
        self._stack.push_async_callback(node.kill)
        return node

    async def _node(self, works: bool, *options: str) -> Node:
        keys = f"{self._key}:default,{self._other_key}:other"
        if self._embedded:
            command = ["bench.load.embedded", self.store, keys, str(SLOTS if works else 0)]
        else:
            command = ["callboard", "serve", "--db", self.store, "--api-port", "0", "--api-keys", keys]
            command += ["--worker-token", self._worker_token, "--log-level", "warning", *options]
            command += ["--app", APP] if works else ["--mode", "api"]
        return await self._process(*command, ready="Serving on", **{turns.SWITCH_VARIABLE: "1"})

    async def _connect(self, node: Node) -> Client:
        return await self._stack.enter_async_context(Client(node.url, self._key))

    async def remote_worker(self, queue: str) -> Node:
        options = ("--url", self.leader.url, "--token", self._worker_token, "--queues", queue)
        return await self._process("callboard", "worker", APP, *options, ready="Working for")

    async def http(self) -> aiohttp.ClientSession:
        session = aiohttp.ClientSession(
            self.leader.url,
            headers={"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"},
            connector=aiohttp.TCPConnector(limit=0),
        )
        return await self._stack.enter_async_context(session)

    async def _epoch(self) -> int:
        while (leadership := await self._observer.leader()) is None:
            await asyncio.sleep(0.005)
        return leadership.epoch

    @asynccontextmanager
    async def probed(self, phase: str, room: bool = True, turn_target: bool = False) -> AsyncIterator[None]:
        """Times another tenant's jobs meanwhile. They have a target if there is `room`: a slot and a CPU."""
        skip = ledger.count("probe")
        prober = await self._process("bench.load.prober", self.leader.url, self._other_key, ready="ready")
        start = time.monotonic()
        yield
        self.figure(f"{phase}: seconds", time.monotonic() - start)
        await asyncio.sleep(start + _SHORTEST_WATCH - time.monotonic())
        sent, _ = await prober.process.communicate(b"\n")
        expect(prober.process.returncode, 0, "the exit status of the other tenant")
        started = {entry.number: entry.at for entry in reversed(ledger.entries("probe", skip))}
        expect(len(started), int(sent), "the other tenant's jobs that started")
        waits = [at * 1000 - sent_ns / 1e6 for sent_ns, at in started.items()]
        most = MOST_PROBE_MS if room and not self._embedded else None
        self.figure(f"{phase}: another tenant's job starts, p99 ms", percentile(waits, 99), most=most)
        turn = turns.longest_turn(self.leader.process.pid, start)
        what = f"{phase}: the leader's longest turn, ms ({turn.what})"
        self.figure(what, turn.seconds * 1000, most=MOST_TURN_MS if turn_target else None)

    async def replace_leader(self, ending: signal.Signals) -> None:
        """Signals the leader, and times a job that is given to its successor in the same instant."""
        await self._standby.kill()
        successor = await self._node(True)
        client, before = await self._connect(successor), await self._epoch()

        async def elected() -> float:
            while await self._epoch() == before:
                await asyncio.sleep(0.005)
            return time.monotonic()

        async def served() -> float:
            await self.leader.process.wait() if ending == signal.SIGTERM else await self.leader.kill()
            job = await client.enqueue(tasks.probe, {"sent": time.monotonic_ns()})
            expect((await job.wait()).state, "completed", "the new leader's first job")
            return time.monotonic()

        start = time.monotonic()
        self.leader.process.send_signal(ending)
        elected_at, served_at = await asyncio.gather(elected(), served())
        self.figure(f"{ending.name} to the next election, s", elected_at - start)
        self.figure("Election to a finished job, s", served_at - elected_at, most=MOST_TAKEOVER_SECONDS)
        self._expected_epoch += 1
        self.leader, self.client = successor, client
        self._standby = await self._node(False)

    async def stored_bytes(self) -> int:
        if self._postgres_url is None:
            return sum(path.stat().st_size for path in self._files.rglob("*") if path.is_file())
        connection = await asyncpg.connect(self._postgres_url)
        try:
            return await connection.fetchval("SELECT pg_database_size(current_database())")
        finally:
            await connection.close()

    async def conclude(self) -> None:
        """The figures that every case with nodes ends with."""
        if not hasattr(self, "_observer"):
            return
        changes = await self._epoch() - self._expected_epoch
        self.figure("Unwanted changes of leader", changes, most=None if self._embedded else 0)
        self.figure("Steps that ran twice", ledger.repeats(), most=0)
