"""Checks a blob's bytes as they pass."""

from hashlib import sha256
from typing import Final, TypeAlias

from ..size_limits import MIB

CHUNK_BYTES: Final = MIB
"""How much of a blob is copied, hashed or sent at once."""

Chunk: TypeAlias = bytes | memoryview


class BlobCheck:
    def __init__(self, digest: str, size: int) -> None:
        """`digest` is the expected SHA-256 in hex, or the start of it."""
        self._digest, self._size = digest, size
        self._hash = sha256()
        self._seen = 0

    def add(self, chunk: Chunk) -> bool:
        """Whether that should be the last chunk."""
        self._hash.update(chunk)
        self._seen += len(chunk)
        return self._seen >= self._size

    def fault(self) -> str | None:
        if self._seen != self._size:
            return f"it has {self._seen:,} bytes, not {self._size:,}"
        return None if self._hash.hexdigest().startswith(self._digest) else "its bytes do not match its hash"
