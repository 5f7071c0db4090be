"""A store's note of how much of the next checkpoint it has already written. See `Batch.ahead`."""

from collections.abc import Sequence

from .schema import Table


class HeadStart:
    def __init__(self) -> None:
        self.written: list[bytes] = []

    def rest_of(self, puts: Sequence[tuple[Table, bytes]]) -> Sequence[tuple[Table, bytes]]:
        """The puts that are left, in order. Those of an earlier leader or checkpoint are other objects."""
        same = 0
        while same < min(len(puts), len(self.written)) and puts[same][1] is self.written[same]:
            same += 1
        del self.written[same:]
        return puts[same:]
