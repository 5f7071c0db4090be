"""A real process is killed after each commit, chunk, write and deletion in a value's life."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from callboard.persistence import admin
from callboard.workflow.blobs.names import names_in

from tests.blobs.victim import KEPT, SWEPT


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
@pytest.mark.parametrize("kind", ["sqlite", "postgres", "s3"])
async def test_no_kill_loses_a_value_that_is_referred_to_or_leaves_one_that_is_not(new_site, kind):
    first = new_site(kind)
    command = [sys.executable, "-m", "tests.blobs.victim", first.location, first.url or ""]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True, check=True
    )
    lines = [line.split() for line in done.stdout.splitlines()]
    assert {tuple(said) for _, *said in lines} == {(), ("kept",), ("kept", "swept")}
    assert len(lines) > (15 if kind == "sqlite" else 6)
    for point, *said in lines:
        site = new_site(location=f"{first.location}_{point}")
        site.url = first.url and f"{first.url}/{point}"
        assert await admin.check(site.location) == []
        await site.start(retention=10)
        jobs = (await site.engine.list_jobs(oldest_first=True)).items
        values = [await site.get(name) for job in jobs for name in names_in(job.payload["value"])]
        assert values == [KEPT, SWEPT][: len(values)]
        assert len(values) >= ("kept" in said)
        for job in jobs:
            if job.ended_at is None:
                await site.engine.service.cancel_job(job.id)
        # Its clock may have been hours ahead of this one.
        await site.advance(10_000)
        await site.outlast_grace()
        assert await site.is_bare(), f"at point {point}"
        await site.stop()
