"""Turns parcels back into deliveries, keeping the large contexts that several jobs share."""

import asyncio
import time
from itertools import islice
from typing import Any, Final, cast

from ...actors.contract.delivery import Delivery
from ...actors.contract.service import WorkService
from ...actors.service.parcels import CONTEXT_FIELD, Layer, Parcel
from ...workflow.size_limits import MIB
from ...workflow.state.context import ContextView, RunContext, Values
from ...workflow.values.codec import Json
from .courier import Changes, bytes_of

_MOST_BYTES: Final = 256 * MIB
_KEPT_FOR: Final = 60.0
_BYTES_PER_RUN: Final = 1024
_MOST_NAMED: Final = 100
"""Copies that a claim tells the server of."""


class _Copy:
    """What has been fetched of one run's context."""

    __slots__ = ("fetching", "large", "size", "used_at", "whole")

    def __init__(self) -> None:
        self.whole: RunContext | None = None
        self.large: dict[tuple[str, int], Json] = {}
        self.size = 0
        self.used_at = 0.0
        self.fetching = asyncio.Lock()


class ContextCache:
    def __init__(self, work: WorkService) -> None:
        self._work = work
        self._copies: dict[str, _Copy] = {}
        """By run; the one used longest ago is first."""
        self._size = 0

    def forget(self) -> None:
        self._copies, self._size = {}, 0

    def latest_copies(self) -> list[tuple[str, int]]:
        """The runs whose next jobs are likely to come soon, and how far the copy of each goes."""
        latest = islice(reversed(self._copies.items()), _MOST_NAMED)
        return [(run_id, copy.whole.position) for run_id, copy in latest if copy.whole is not None]

    def catch_up(self, copies: list[tuple[str, int]], changes: dict[str, Changes]) -> None:
        """`changes` follow the positions in `copies`."""
        for run_id, after in copies:
            if run_id in changes and run_id in self._copies:
                self._extend(run_id, self._copies[run_id], after, changes[run_id])

    def _extend(self, run_id: str, copy: _Copy, after: int, changes: Changes) -> None:
        # While they were on their way, another answer may have extended the copy, or it may have begun again.
        if copy.whole is not None and copy.whole.position >= after:
            new = changes[copy.whole.position - after :]
            for name, result in new:
                copy.whole.put(name, result)
            self._grow(run_id, copy, bytes_of(new))

    async def unpack(self, parcels: list[Parcel]) -> list[Delivery]:
        """Leaves out a job that was cancelled before its context was fetched."""
        began, deliveries, incomplete = time.monotonic(), [], []
        for parcel in parcels:
            fields: tuple[Any, ...] = parcel
            delivery, layers = Delivery(*fields), fields[CONTEXT_FIELD]
            if layers is not None:
                delivery.context = self._at_hand(layers)
                if delivery.context is None:
                    incomplete.append((delivery, layers))
            deliveries.append(delivery)
        if incomplete:
            fetches = [asyncio.ensure_future(self._context(*each)) for each in incomplete]
            try:
                contexts = await asyncio.gather(*fetches)
            finally:
                for fetch in fetches:
                    fetch.cancel()
            gone = set()
            for (delivery, _), context in zip(incomplete, contexts, strict=True):
                delivery.context = context
                if context is None:
                    gone.add(delivery.job_id)
            deliveries = [delivery for delivery in deliveries if delivery.job_id not in gone]
        self._trim(began)
        return deliveries

    def _at_hand(self, layers: list[Layer]) -> Values | None:
        """The context, in the common cases where nothing need be fetched and so no task started."""
        run_id, position, values = layers[0]
        if values is None:
            whole = self._copy(run_id).whole
            return ContextView(whole, position) if whole is not None and whole.position >= position else None
        if len(layers) == 1 and int not in map(type, values.values()):
            return cast(dict[str, Json], values)
        return None

    async def _context(self, delivery: Delivery, layers: list[Layer]) -> Values | None:
        view: ContextView | None = None
        for depth in reversed(range(len(layers))):
            run_id, position, values = layers[depth]
            if values is None:
                context = await self._whole(delivery, depth, run_id, position, view)
            else:
                complete = await self._values(delivery, depth, run_id, values)
                context, position = None if complete is None else RunContext(complete, view), 0
            if context is None:
                return None
            view = ContextView(context, position)
        return view

    async def _whole(
        self, delivery: Delivery, depth: int, run_id: str, position: int, parent: ContextView | None
    ) -> RunContext | None:
        copy = self._copy(run_id)
        async with copy.fetching:
            while copy.whole is None or copy.whole.position < position:
                after = None if copy.whole is None else copy.whole.position
                excerpt = await self._work.read_context(delivery.job_id, delivery.token, depth, after)
                if excerpt is None:
                    return None
                copy.whole = copy.whole or RunContext(excerpt.values, parent)
                self._grow(run_id, copy, sum(map(len, excerpt.values.values())))
                self._extend(run_id, copy, after or 0, excerpt.changes)
        return copy.whole

    async def _values(
        self, delivery: Delivery, depth: int, run_id: str, values: dict[str, Json | int]
    ) -> dict[str, Json] | None:
        small = {name: value for name, value in values.items() if isinstance(value, str)}
        if len(small) == len(values):
            return small
        copy, named = self._copy(run_id), {name: at for name, at in values.items() if isinstance(at, int)}
        async with copy.fetching:
            if missing := [name for name, at in named.items() if (name, at) not in copy.large]:
                excerpt = await self._work.read_context(delivery.job_id, delivery.token, depth, names=missing)
                if excerpt is None:
                    return None
                copy.large.update(((name, named[name]), text) for name, text in excerpt.values.items())
                self._grow(run_id, copy, sum(map(len, excerpt.values.values())))
        return {name: small[name] if name in small else copy.large[name, named[name]] for name in values}

    def _copy(self, run_id: str) -> _Copy:
        copy = self._copies.pop(run_id) if run_id in self._copies else _Copy()
        self._copies[run_id] = copy
        if not copy.size:
            self._grow(run_id, copy, _BYTES_PER_RUN)
        copy.used_at = time.monotonic()
        return copy

    def _grow(self, run_id: str, copy: _Copy, size: int) -> None:
        copy.size += size
        if self._copies.get(run_id) is copy:
            self._size += size

    def _trim(self, now: float) -> None:
        while self._copies:
            run_id, oldest = next(iter(self._copies.items()))
            if oldest.used_at >= now or (self._size <= _MOST_BYTES and oldest.used_at > now - _KEPT_FOR):
                return
            self._size -= self._copies.pop(run_id).size
