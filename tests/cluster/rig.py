"""Engines that share a store on the test's own loop."""

from contextlib import asynccontextmanager

import pytest
from callboard import Engine, Limits


@pytest.fixture
def through_a_follower(tmp_path):
    @asynccontextmanager
    async def way_in(app, limits=None, **options):
        store, limits = tmp_path / "store.db", limits or Limits()
        async with (
            Engine(store, limits=limits),
            Engine(store, app, limits=limits, drain_timeout=0, **options) as follower,
        ):
            assert follower.role == "follower"
            yield follower

    return way_in
