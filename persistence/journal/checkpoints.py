"""Decides what each batch is stored as: a journal entry, a partial checkpoint or a full one."""

from collections.abc import Sequence
from typing import Final

from ...workflow.size_limits import MIB
from ...workflow.state.job import Job
from ...workflow.state.run import Run
from ..store import Checkpoint, Query
from .compression import Compressor
from .dirty_set import DirtySet
from .encoding import Rows, journal_entry

CHECKPOINT_ROWS: Final = 2048
"""Past this comes a checkpoint, which lets resting work leave memory. It is few enough that steady work
frees its objects before they set off Python's cycle collector."""
LIVE_ROWS_PER_BATCH: Final = 1024
"""Rows are encoded on the loop, so more live work than this goes to the tables over several batches."""
JOURNAL_BYTES: Final = 32 * MIB
"""However much live work there is, the journal is emptied at this length. A new leader folds all of it into
the tables before it serves anyone, so this bounds the time that a takeover needs."""


class CheckpointPolicy:
    def __init__(self, changes: DirtySet) -> None:
        self._changes = changes
        self._compressor = Compressor()
        self.full_wanted = False
        """A full checkpoint is due. Until it is made, each batch encodes some of the live work."""

    @property
    def room(self) -> int:
        """Bytes of users' values that the next batch may take. Each may be journaled twice: job and run.

        It runs out a little past `JOURNAL_BYTES`, so that callers wait until the journal has been emptied.
        """
        return max(JOURNAL_BYTES + JOURNAL_BYTES // 6 - self._changes.journal_bytes, 0) // 2

    def prepare_full(self) -> bool:
        """Before a full checkpoint that cannot wait, encodes some live work if a turn could not do all."""
        too_much = self._changes.waiting > LIVE_ROWS_PER_BATCH
        if too_much:
            self._changes.drain(LIVE_ROWS_PER_BATCH)
        return too_much

    def content(
        self, jobs: list[Job], runs: list[Run], rows: Rows, deletions: Sequence[Query], checkpoint_rows: int
    ) -> bytes | Checkpoint:
        changes = self._changes
        changes.add(jobs, runs, rows)
        covered, waiting = len(changes.next), changes.waiting
        # Live work that is written will be written again, so it may add only a sixteenth to the rows.
        little_live = waiting <= max(LIVE_ROWS_PER_BATCH // 4, changes.rows_since_emptied // 16)
        if changes.journal_bytes >= JOURNAL_BYTES or (little_live and covered + waiting >= checkpoint_rows):
            self.full_wanted = True

        most_live = LIVE_ROWS_PER_BATCH + len(jobs) + len(runs)
        entry, partial = None, covered >= checkpoint_rows
        if not (deletions or (self.full_wanted and waiting <= most_live)):
            entry = journal_entry(rows, jobs, runs, changes.journal_bytes, checkpointed=partial)
        if entry is None:
            self.full_wanted = False
            return changes.full_checkpoint(deletions)
        changes.journal_bytes += len(entry)
        self.full_wanted |= not self.room
        entry = self._compressor.stored(entry)
        if self.full_wanted:
            changes.drain(most_live)
        if partial:
            return changes.partial_checkpoint(entry)
        changes.work_ahead()
        return entry
