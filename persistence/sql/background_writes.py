"""A store's note of how much of the next checkpoint it has already written. See `Batch.ahead`."""

from collections.abc import Iterator, Sequence

from ..schema import Table
from ..store import Put


class HeadStart:
    def __init__(self) -> None:
        self._written: list[bytes] = []
        self.failed = False
        """If so, the rest is left to the checkpoint: trying again after every commit would slow them all."""

    def rest_of(self, puts: Sequence[Put]) -> Sequence[Put]:
        """The puts that are left, in order. Those of an earlier leader or checkpoint are other objects."""
        same = len(self._written)
        if same and (same > len(puts) or puts[same - 1][1] is not self._written[-1]):
            self._written, same = [], 0
        return puts[same:]

    def for_checkpoint(self, puts: Sequence[Put]) -> Sequence[Put]:
        """The rest, for the last time. A checkpoint that has to be repeated puts everything."""
        rest = self.rest_of(puts)
        self._written, self.failed = [], False
        return rest

    def statements(self, puts: Sequence[Put]) -> Iterator[dict[Table, bytes]]:
        """The rest, in groups that one statement can put. Asking for the next says that the last landed."""
        group: dict[Table, bytes] = {}
        for table, rows in self.rest_of(puts):
            if table in group:
                yield group
                self._written += group.values()
                group = {}
            group[table] = rows
        if group:
            yield group
            self._written += group.values()
