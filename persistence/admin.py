"""Backs up, checks and copies whole stores."""

import os
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import ExitStack, aclosing, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import TypeAlias

import orjson

from ..workflow.errors import StoreError
from .blobs.folder import flush, flush_folder
from .blobs.places import TABLE, Places, check_url
from .blobs.transfer import Carrier, has_blobs
from .journal.compression import entry_text
from .open import is_file, open_durable
from .schema import DEFINITIONS, RUNS
from .sqlite.store import FileStore
from .store import Password, Query, StoreUnavailable, Test
from .transfer import DurableStore, Part

Location: TypeAlias = str | os.PathLike[str]

_EXAMPLES = 20


@asynccontextmanager
async def _opened(
    location: Location, *, create: bool = True, password: Password | None = None
) -> AsyncIterator[DurableStore]:
    store = await open_durable(location, create=create, password=password)
    try:
        yield store
    finally:
        await store.close()


async def backup(location: Location, target: Location, *, password: Password | None = None) -> list[str]:
    """Writes the store as it was at one instant to a new SQLite file. Its leader need not stop.

    The file holds the large values too. Returns a line for each one that was missing or damaged.
    """
    if not is_file(target):
        raise StoreError("a backup is a SQLite file: give a path to write it to")
    path = Path(target).expanduser().absolute()
    _require_unused(path)
    async with _opened(location, create=False, password=password) as source:
        try:
            # The file gets its name only when it is whole.
            with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
                draft = Path(folder, "backup")
                draft.touch(0o600)
                problems = await _write(source, draft)
                with draft.open("r+b") as file:
                    flush(file.fileno())
                _require_unused(path)
                draft.rename(path)
            flush_folder(path.parent)
        except OSError as error:
            raise StoreError(f"cannot write {path}: {error.strerror}") from error
    return problems


def _require_unused(path: Path) -> None:
    # SQLite would replay a log left by an earlier file of this name into the new one.
    for taken in (str(path), f"{path}-wal"):
        if os.path.lexists(taken):
            raise StoreError(f"{taken} already exists: a backup replaces nothing")


async def _write(source: DurableStore, draft: Path) -> list[str]:
    if isinstance(source, FileStore) and not await has_blobs(source):
        await source.snapshot(draft)
        if not await has_blobs(source):
            return []
        os.truncate(draft, 0)
    async with _opened(draft) as target:
        problems = await _fill(target, source, source.export(), inside=True)
    if Path(f"{draft}-wal").exists():
        raise StoreError("cannot finish the backup: its log could not be folded in. Is the disk full?")
    return problems


async def _fill(
    target: DurableStore,
    source: DurableStore,
    parts: AsyncGenerator[Part, None],
    *,
    url: str | None = None,
    inside: bool = False,
) -> list[str]:
    """The target gets large values of its own: `inside` its database, or at `url`, or in its usual place."""
    with ExitStack() as stack:
        old = stack.enter_context(closing(Places(await source.blob_home())))
        new = stack.enter_context(closing(Places(await target.blob_home(), url)))
        if inside:
            new.current = TABLE
        carrier = Carrier(old, new)
        async with aclosing(parts), aclosing(carrier.carry(parts)) as carried:
            try:
                await target.fill(carried)
            except Exception:
                # If only the commit's answer was lost, the values are needed.
                if not carrier.finished:
                    await carrier.undo()
                raise
    return carrier.problems


async def copy(
    source: Location,
    target: Location,
    *,
    password: Password | None = None,
    target_password: Password | None = None,
    blobs: str | None = None,
) -> list[str]:
    """Moves everything, live runs included, into an empty store. If it fails, the target stays empty.

    It leads both stores while it copies, so the source cannot accept work that the copy would miss.
    Returns a line for each large value that was missing or damaged.
    """
    url = None if blobs is None else check_url(blobs)
    async with _opened(source, create=False, password=password) as old:
        epoch = await old.try_lead()
        if epoch is None:
            raise StoreError("the source is in use: stop every engine on it before copying, or make a backup")
        async with _opened(target, password=target_password) as new:
            if await new.try_lead() is None:
                raise StoreError("the target is in use, or is the source: copy into a new store")
            return await _fill(new, old, _export_undisturbed(old, epoch), url=url)


async def _export_undisturbed(store: DurableStore, epoch: int) -> AsyncGenerator[Part, None]:
    async with aclosing(store.export()) as parts:
        async for part in parts:
            yield part
    leader = await store.leader()
    if leader is None or leader.epoch != epoch:
        raise StoreError("an engine may have started on the source during the copy: stop it and copy again")


async def check(location: Location, *, password: Password | None = None) -> list[str]:
    """What is wrong with a store, a line for each problem. Raises only if the store cannot be reached."""
    try:
        async with _opened(location, create=False, password=password) as store:
            return await store.damage() or await _check_contents(store)
    except StoreUnavailable:
        raise
    except StoreError as error:
        return [str(error)]


async def _check_contents(store: DurableStore) -> list[str]:
    problems = []
    entries = 0
    with closing(Places(await store.blob_home())) as places:
        blobs = Carrier(places)
        async with aclosing(store.export()) as parts:
            async for part in blobs.carry(parts):
                match part:
                    case (table, rows) if not _is_json(rows):
                        problems.append(f"table {table.name} holds a value that is not JSON")
                    case bytes(entry):
                        entries += 1
                        if not _is_json(entry, entry_text):
                            problems.append(f"entry {entries} of the journal is not JSON")
    problems += blobs.problems
    lost: list[Test] = [
        ("definition", "not null", None),
        ("definition", "missing from", [(DEFINITIONS, "id")]),
    ]
    orphans = await store.select(Query(RUNS, lost, limit=_EXAMPLES, columns=["id"]))
    return list(dict.fromkeys(problems)) + [f"run {run_id} has lost its definition" for (run_id,) in orphans]


def _is_json(stored: bytes, as_text: Callable[[bytes], bytes] = bytes) -> bool:
    with suppress(ValueError):
        orjson.loads(as_text(stored))
        return True
    return False
