"""Moves the large parts of values to and from blobs, without a long turn of the loop."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import Any, Final, Protocol, TypeVar

from ...persistence.native_threads import start_thread
from ...workflow.json_pieces import IN_PIECES
from ...workflow.values import tags
from ...workflow.values.codec import QUICK_BYTES, Json
from ...workflow.values.loading import AT_ONCE
from ...workflow.values.splitting import Piece, split
from ..contract.requests import NewJob
from ..runtime.off_loop import off_loop

T = TypeVar("T")

_FIRST_PAUSE: Final = 0.02
_LONGEST_PAUSE: Final = 1.0


class BlobAccess(Protocol):
    """The part of `Blobs` that values need."""

    async def put(self, tenant: str, data: bytes) -> str: ...

    async def get(self, tenant: str, name: str) -> bytes: ...


def pauses() -> Iterator[float]:
    """The seconds to wait between the tries of a transfer, while the store is out of reach."""
    length = _FIRST_PAUSE
    while True:
        yield length * random.uniform(0.7, 1)
        length = min(2 * length, _LONGEST_PAUSE)


async def by_size(size: int, work: Callable[[], T]) -> T:
    """Runs work on a value of that size, off the loop if it is large."""
    return work() if size <= QUICK_BYTES else await off_loop(size, work)


async def in_own_thread(work: Callable[[], T]) -> T:
    """For work that waits for blobs, and so must not hold up the few threads that `off_loop` has."""
    answer, variables = Future[T](), copy_context()
    variables.run(IN_PIECES.set, True)

    def run() -> None:
        if answer.set_running_or_notify_cancel():
            try:
                answer.set_result(variables.run(work))
            except BaseException as error:
                answer.set_exception(error)

    start_thread(run, "callboard-values")
    return await asyncio.wrap_future(answer)


async def each_of(items: Sequence[Any], call: Callable[[Any], Awaitable[T]]) -> list[T]:
    """The results in order, with a few calls under way at a time."""
    if len(items) == 1:
        return [await call(items[0])]
    results: list[T] = []
    for start in range(0, len(items), AT_ONCE):
        calls = [asyncio.ensure_future(call(item)) for item in items[start : start + AT_ONCE]]
        try:
            results += await asyncio.gather(*calls)
        finally:
            for unfinished in calls:
                unfinished.cancel()
    return results


def is_large(text: Json | None) -> bool:
    return text is not None and len(text) > tags.LARGE_BYTES


async def store(text: Json, blobs: BlobAccess, tenant: str, keep_outline: bool = False) -> Json:
    """The text with references in place of its large parts, once those are on disk."""
    if len(text) <= tags.LARGE_BYTES:
        return text

    async def put(piece: Piece) -> None:
        content = await by_size(len(piece.data) if piece.blobs else 0, piece.content)
        piece.stored_as(await blobs.put(tenant, content))

    outline = await by_size(len(text), partial(split, text, keep_outline))
    for pieces in outline.rounds():
        await each_of(pieces, put)
    return outline.content().decode()


def store_blocking(text: Json, put: Callable[[bytes], str], keep_outline: bool = False) -> Json:
    if len(text) <= tags.LARGE_BYTES:
        return text
    outline = split(text, keep_outline)
    for pieces in outline.rounds():
        for piece in pieces:
            piece.stored_as(put(piece.content()))
    return outline.content().decode()


def large_jobs(jobs: Iterable[NewJob]) -> list[NewJob]:
    most = tags.LARGE_BYTES
    return [job for job in jobs if len(job.payload) > most or (job.args and len(job.args) > most)]


async def store_jobs(jobs: Sequence[NewJob], blobs: BlobAccess, tenant: str) -> None:
    """Changes the jobs."""

    async def store_payload(job: NewJob) -> None:
        job.payload = await store(job.payload, blobs, tenant)

    await each_of(jobs, store_payload)
    given = stored = None
    for job in jobs:  # The jobs of one call share their args.
        if job.args is not given:
            given, stored = job.args, job.args and await store(job.args, blobs, tenant, keep_outline=True)
        job.args = stored


async def store_members(members: dict[str, Json], blobs: BlobAccess, tenant: str) -> dict[str, Json]:
    """References for those of a context's values that are large."""
    names = [name for name, text in members.items() if len(text) > tags.LARGE_BYTES]
    return dict(
        zip(names, await each_of(names, lambda name: store(members[name], blobs, tenant)), strict=True)
    )
