"""The CPU-bound jobs with no engine, to show what a second process gains on this machine."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

from ..shapes import burn, work
from . import Fetch, Place


class Driver:
    def __init__(self, pool: ProcessPoolExecutor) -> None:
        self._pool = pool

    async def jobs(self, numbers: range) -> Fetch:
        await asyncio.gather(*(asyncio.wrap_future(self._pool.submit(burn)) for _ in numbers))
        results = [work(number, "job") for number in numbers]

        async def fetch() -> list[Any]:
            return results

        return fetch


@asynccontextmanager
async def start(place: Place, computing: int) -> AsyncIterator[Driver]:
    with ProcessPoolExecutor(computing) as pool:
        yield Driver(pool)
