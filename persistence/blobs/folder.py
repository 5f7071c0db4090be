"""Blobs as files in a folder beside a SQLite store."""

import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any, Final, TypeVar

from ...workflow.blobs.check import CHUNK_BYTES, Chunk
from ..sqlite.thread import CallThread
from ..store import StoreUnavailable
from .place import GroupWriter, Piece, gathered

T = TypeVar("T")

_WRITERS: Final = 3
"""The system merges flushes that are asked for at the same time."""
_FLUSH_EVERY: Final = 16 * CHUNK_BYTES
"""A commit's flush can queue behind this file's, so that must never have much to write."""


class Folder:
    """Implements `Place`. Small writes, reads and bulk work have threads of their own."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._root = Path(f"{store}-blobs")
        self._threads: dict[str, CallThread] = {}
        self._closed = False
        self._flushed_folders: set[str] = set()
        self._small = GroupWriter(
            *[partial(self._call, f"writer-{n}", self._write_files) for n in range(_WRITERS)]
        )

    def close(self) -> None:
        self._closed = True
        for thread in self._threads.values():
            thread.stop()

    async def _call(self, thread: str, function: Callable[..., T], *arguments: Any) -> T:
        if self._closed:
            raise StoreUnavailable(f"{self._root} is closed")
        if thread not in self._threads:
            self._threads[thread] = CallThread(f"callboard-blob-{thread}")
        try:
            return await self._threads[thread].call(function, *arguments)
        except OSError as error:
            raise StoreUnavailable(f"{self._root} cannot be used now: {error.strerror}") from error

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"

    async def write(self, key: str, size: int, chunks: AsyncIterator[Chunk]) -> None:
        if size <= CHUNK_BYTES:
            await self._small.write(Piece(key, await gathered(chunks)))
            return
        file = await self._call("bulk", self._create, key)
        try:
            unflushed = 0
            async for chunk in chunks:
                await self._call("bulk", _write_all, file, chunk)
                if (unflushed := unflushed + len(chunk)) >= _FLUSH_EVERY:
                    unflushed = 0
                    await self._call("bulk", flush, file.fileno())
            await self._call("bulk", self._flush_files, [file])
        finally:
            # In the thread, which may still be writing for a caller that was cancelled.
            file.close() if self._closed else self._threads["bulk"].send(file.close)

    def _write_files(self, pieces: list[Piece]) -> None:
        """All are on their way to the disk before the first flush, so the later flushes have little to do."""
        with ExitStack() as stack:
            files = []
            for key, data in pieces:
                files.append(file := stack.enter_context(self._create(key)))
                _write_all(file, data)
            self._flush_files(files)

    def _flush_files(self, files: list[FileIO]) -> None:
        for file in files:
            flush(file.fileno())
        for folder in {os.path.dirname(str(file.name)) for file in files}:
            flush_folder(folder)
            if folder not in self._flushed_folders:
                for parent in Path(folder).relative_to(self._root.parent).parents:
                    flush_folder(self._root.parent / parent)
                self._flushed_folders.add(folder)

    def _create(self, key: str) -> FileIO:
        path = self._path(key)
        for _ in range(2):  # A sweep may remove the new folder while it is still empty.
            with suppress(FileNotFoundError):
                return FileIO(path, "w")
            with suppress(FileNotFoundError):
                self._make_folders(key)
        return FileIO(path, "w")

    def _make_folders(self, key: str) -> None:
        """They let in whoever may read the store. Any that root makes must stay usable by its owner."""
        status = self._store.stat()
        mode = status.st_mode & 0o666 | status.st_mode >> 2 & 0o111 | 0o700
        self._flushed_folders.clear()
        for parent in reversed(Path(key).parents):
            with suppress(FileExistsError):
                (folder := self._root / parent).mkdir(0o700)
                with suppress(PermissionError):
                    if hasattr(os, "chown"):
                        os.chown(folder, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
                    folder.chmod(mode)

    async def read(self, key: str, size: int) -> AsyncGenerator[Chunk, None]:
        for start in range(0, size, CHUNK_BYTES):
            chunk = await self._call("reader", _read, self._path(key), start, min(CHUNK_BYTES, size - start))
            if not chunk:
                return
            yield chunk

    async def size(self, key: str) -> int | None:
        return await self._call("reader", _size, self._path(key))

    async def delete(self, keys: Sequence[str]) -> None:
        await self._call("sweeper", self._delete, keys)

    def _delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with suppress(FileNotFoundError):
                os.unlink(self._path(key))
        folders = {folder for key in keys for folder in Path(key).parents}
        for folder in sorted(folders, reverse=True):
            # Flushed, or a power cut could bring back a file whose tombstone is gone.
            with suppress(FileNotFoundError):
                flush_folder(self._root / folder)
            with suppress(OSError):
                (self._root / folder).rmdir()


def _write_all(file: FileIO, data: Chunk) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
    if hasattr(os, "posix_fadvise"):  # Starts writing the pages out, without waiting for them.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read(path: str, start: int, count: int) -> bytes:
    with suppress(FileNotFoundError), FileIO(path) as file:
        if start:
            file.seek(start)
        return file.read(count)
    return b""


def _size(path: str) -> int | None:
    with suppress(FileNotFoundError):
        return os.stat(path).st_size
    return None


def flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync stops at the drive's cache.
        import fcntl

        with suppress(OSError):  # Not every file system has it.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def flush_folder(path: str | Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            flush(descriptor)
        finally:
            os.close(descriptor)
