"""Journal entries as they are stored: JSON, which is compressed once it would fill much of a page.

A batch repeats itself, and often shrinks to a twentieth. A commit's time follows the pages that it writes.
"""

from typing import Final

import zstandard

_LEAST_BYTES: Final = 2048


class Compressor:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress

    def stored(self, entry: bytes) -> bytes:
        return entry if len(entry) < _LEAST_BYTES else self._compress(entry)


def entry_text(stored: bytes) -> bytes:
    """Raises ValueError if a compressed entry is damaged."""
    if not stored.startswith(zstandard.FRAME_HEADER):
        return stored
    # As a stream, so that a damaged header cannot ask for any amount of memory.
    stream = zstandard.ZstdDecompressor().decompressobj()
    try:
        text = stream.decompress(stored)
    except zstandard.ZstdError as error:
        raise ValueError(error) from error
    if not stream.eof:
        raise ValueError("it is cut short")
    return text
