"""Answers a claim with its jobs and with what their runs' contexts have gained, which saves a round trip."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ...actors.contract.operation import claims
from ...actors.contract.requests import WorkerProfile
from ...actors.contract.service import WorkService
from ...actors.service.parcels import CONTEXT_FIELD, PARCELS_BYTES, Parcel
from ...workflow.state.outcome import Outcome
from ...workflow.values.codec import Json

Changes: TypeAlias = list[tuple[str, Json | None]]


@dataclass(slots=True)
class Haul:
    parcels: list[Parcel]
    changes: dict[str, Changes]
    """By run: what follows the position of the worker's copy. Whatever is missing here, it fetches."""


def bytes_of(changes: Changes) -> int:
    return sum(len(result or "") for _, result in changes)


class Courier:
    def __init__(self, work: WorkService) -> None:
        self._work = work

    @claims
    async def collect(
        self,
        worker: str | WorkerProfile,
        max_jobs: int,
        lease: float,
        wait: float,
        outcomes: Sequence[Outcome] = (),
        copies: Sequence[tuple[str, int]] = (),
    ) -> Haul:
        """`take`, for a worker that has copies of these runs' contexts, each up to a position."""
        haul = Haul(await self._work.take(worker, max_jobs, lease, wait, outcomes), {})
        if reads := _reads_to_catch_up(haul.parcels, dict(copies)):
            excerpts = await asyncio.gather(*(self._work.read_context(*read) for read in reads.values()))
            room = PARCELS_BYTES
            for run_id, excerpt in zip(reads, excerpts, strict=True):
                if excerpt is not None and (room := room - bytes_of(excerpt.changes)) >= 0:
                    haul.changes[run_id] = excerpt.changes
        return haul


def _reads_to_catch_up(parcels: list[Parcel], copies: dict[str, int]) -> dict[str, tuple[str, int, int, int]]:
    """For each run whose copy is behind, the arguments of `read_context`."""
    reads = {}
    for parcel in parcels if copies else ():
        fields: tuple[Any, ...] = parcel
        for depth, (run_id, position, values) in enumerate(fields[CONTEXT_FIELD] or ()):
            if values is None and copies.get(run_id, position) < position:
                reads[run_id] = (parcel[0], parcel[1], depth, copies[run_id])
    return reads
