"""Blobs in an S3-compatible object store. Importing this needs the `s3` extra."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Final

from obstore import open_writer_async
from obstore.exceptions import BaseError
from obstore.store import S3Store

from ...workflow.blobs.check import CHUNK_BYTES, Chunk
from ..store import StoreUnavailable
from .place import gathered

_PART_BYTES: Final = 8 * CHUNK_BYTES
_PARTS_AT_ONCE: Final = 4
_RETRY_FOR: Final = timedelta(seconds=10)


class Bucket:
    """Implements `Place`. The endpoint, the region and the keys come from the AWS_* variables."""

    def __init__(self, url: str) -> None:
        self._url = url
        with self._explained():
            self._store = S3Store.from_url(url, retry_config={"max_retries": 4, "retry_timeout": _RETRY_FOR})

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            # The rest is a dump of the client's own structures.
            cause = re.sub(r"\s+", " ", str(error).partition("\n\nDebug source")[0])
            raise StoreUnavailable(f"{self._url} cannot be used now: {cause}") from None

    async def write(self, key: str, size: int, chunks: AsyncIterator[Chunk]) -> None:
        if size <= CHUNK_BYTES:
            data = await gathered(chunks)
            with self._explained():
                await self._store.put_async(key, data, use_multipart=False)
            return
        writer = open_writer_async(self._store, key, buffer_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE)
        async for chunk in chunks:
            with self._explained():
                await writer.write(bytes(chunk))
        with self._explained():
            await writer.close()  # The object appears only now.

    async def read(self, key: str, size: int) -> AsyncGenerator[Chunk, None]:
        # A request for each part, because the client's time limit would cut off a slow reader of the whole.
        for start in range(0, size, _PART_BYTES):
            with self._explained():
                try:
                    part = await self._store.get_range_async(
                        key, start=start, end=min(start + _PART_BYTES, size)
                    )
                except FileNotFoundError:
                    return
                except BaseError:
                    if (await self.size(key) or 0) <= start:
                        return
                    raise
            for offset in range(0, len(part), CHUNK_BYTES):
                yield memoryview(part)[offset : offset + CHUNK_BYTES]

    async def size(self, key: str) -> int | None:
        with self._explained(), suppress(FileNotFoundError):
            return (await self._store.head_async(key))["size"]
        return None

    async def delete(self, keys: Sequence[str]) -> None:
        with self._explained():
            await self._store.delete_async(list(keys))
