"""Small blobs that this leader has just written. The next step or a waiting caller often wants them."""

from collections.abc import Callable
from typing import Final, NamedTuple

from cachetools import LRUCache, TTLCache

from ...workflow.size_limits import MIB

KEPT_SECONDS: Final = 2.0
"""Short, because until then nothing looks at the stored bytes, and so nothing finds damage to them."""
_MOST_BYTES: Final = 32 * MIB
_MOST_BLOBS: Final = 2048
_SAMPLE_BYTES: Final = 64


class Written(NamedTuple):
    key: str
    data: bytes


class RecentBlobs:
    def __init__(self, monotonic: Callable[[], float]) -> None:
        self._by_name = TTLCache[str, Written](_MOST_BYTES, KEPT_SECONDS, monotonic, _weight)
        self._by_sample = LRUCache[tuple[str, int, bytes], str](_MOST_BLOBS)

    def add(self, tenant: str, name: str, written: Written) -> None:
        self._by_name[name] = written
        self._by_sample[_sample(tenant, written.data)] = name

    def get(self, name: str) -> Written | None:
        try:
            return self._by_name[name]
        except KeyError:
            return None

    def name_of(self, tenant: str, data: bytes) -> str | None:
        """For a value that a step passes on. Comparing bytes is some twenty times quicker than hashing."""
        name = self._by_sample.get(_sample(tenant, data))
        written = None if name is None else self.get(name)
        return name if written is not None and written.data == data else None

    def clear(self) -> None:
        self._by_name.clear()


def _weight(written: Written) -> int:
    return max(len(written.data), _MOST_BYTES // _MOST_BLOBS)


def _sample(tenant: str, data: bytes) -> tuple[str, int, bytes]:
    return tenant, len(data), data[:_SAMPLE_BYTES] + data[-_SAMPLE_BYTES:]
