"""Who is let into the next batch when the open one is full."""

import asyncio

from callboard.actors.contract.requests import NewJob
from callboard.persistence.journal import backpressure

from tests.actors.leader_rig import spin


async def test_one_tenants_flood_does_not_keep_anothers_write_waiting(rig, monkeypatch):
    monkeypatch.setattr(backpressure, "BATCH_RECORDS", 2)
    await rig.start()
    stored = []

    async def enqueue(tenant, name):
        await rig.leader.service(tenant).enqueue([NewJob("t"), NewJob("t")])
        stored.append(name)

    rig.store.before_commit.shut()
    flood = asyncio.gather(*(enqueue("flood", number) for number in range(20)))
    await rig.store.before_commit.entered()
    other = asyncio.create_task(enqueue("other", "other"))
    await spin()
    rig.store.before_commit.open()
    await asyncio.gather(flood, other)
    # One batch was being committed and the next was full.
    assert stored == [0, 1, "other", *range(2, 20)]
