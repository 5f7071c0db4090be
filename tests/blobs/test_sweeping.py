"""What a sweep removes, and what it must leave."""

import asyncio

import pytest
from callboard.actors.blobs import sweeper
from callboard.actors.blobs.keeper import GRACE
from callboard.actors.contract.requests import WorkerProfile
from callboard.persistence.blobs.table import ChunkTable
from callboard.persistence.schema import BLOB_TOMBSTONES
from callboard.workflow.blobs.names import BlobError, link
from callboard.workflow.state.outcome import Outcome

from tests.actors.leader_rig import FaultyStore, Valve, spin, until
from tests.blobs.rig import LONG, content


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(sweeper, "PAGE_ROWS", 2)


async def test_an_orphan_goes_after_its_grace_period_even_with_no_retention(site):
    kept = await site.put(content(0))
    await site.refer_to(kept)
    orphans = [await site.put(content(seed)) for seed in range(1, 6)] + [await site.put(content(1, LONG))]
    await site.advance(GRACE - 100)
    assert await site.held() == 6 * 30_000 + LONG
    await site.start()
    await site.advance(100)
    assert (await site.held(), await site.get(kept)) == (30_000, content(0))
    with pytest.raises(BlobError, match="missing"):
        await site.get(orphans[0])
    assert await site.rows(BLOB_TOMBSTONES) == []


async def test_a_shared_value_goes_only_after_its_last_reference(site):
    await site.start(retention=100)
    name = await site.put(content(0))
    jobs = [await site.refer_to(name) for _ in range(5)]
    for job in jobs[1:]:
        await job.cancel()
    await site.outlast_grace()
    assert [job.id for job in (await site.engine.list_jobs()).items] == [jobs[0].id]
    assert await site.get(name) == content(0)
    await jobs[0].cancel()
    await site.advance(100)
    assert await site.get(name) == content(0)  # For a reader who has only just been given the reference.
    await site.advance(GRACE)
    assert await site.is_bare()


async def test_another_tenants_reference_to_the_same_bytes_keeps_only_its_own(new_site):
    site = await new_site("memory").start()
    mine, _ = await site.put(content(0)), await site.put(content(0), "another")
    await site.refer_to(mine)
    await site.outlast_grace()
    assert [row.id for row in await site.rows()] == [mine]


@pytest.fixture
async def faulty(new_site):
    site = new_site(location=FaultyStore())
    return await site.start()


@pytest.mark.parametrize("moment", ["before the tombstone", "after the tombstone", "during the deletion"])
async def test_a_writer_who_finds_its_hash_there_does_not_lose_it_to_a_sweep(faulty, monkeypatch, moment):
    name, valve = await faulty.put(content(0)), Valve()
    owner, method = {
        "before the tombstone": (sweeper.Sweeper, "_bury_page"),
        "after the tombstone": (sweeper.Sweeper, "_delete_buried"),
        "during the deletion": (ChunkTable, "delete"),
    }[moment]
    real = getattr(owner, method)

    async def held_up(*arguments):
        await valve.pass_through()
        await real(*arguments)

    await faulty.advance(0)
    monkeypatch.setattr(owner, method, held_up)
    valve.shut()
    faulty.clock.advance(GRACE)
    await valve.entered()
    assert await faulty.put(content(0)) == name
    valve.open()
    await faulty.advance(0)
    assert await faulty.get(name) == content(0)
    assert await faulty._sql("SELECT count(*) FROM blob_chunks") == 1


async def test_a_writer_who_read_the_row_just_before_its_deletion_keeps_the_bytes(faulty, monkeypatch):
    name, valve, size = await faulty.put(content(0)), Valve(), ChunkTable.size

    async def slow_size(*arguments):
        found = await size(*arguments)
        await valve.pass_through()
        return found

    await faulty.advance(0)
    monkeypatch.setattr(ChunkTable, "size", slow_size)
    faulty.location.before_commit.shut()
    faulty.clock.advance(GRACE)
    await faulty.location.before_commit.entered()
    assert faulty.location.batches[-1].content.deletions
    valve.shut()
    writer = asyncio.create_task(faulty.put(content(0)))
    await valve.entered()
    faulty.location.before_commit.open()
    await until(lambda: faulty.hub.retention.idle)
    valve.open()
    assert await writer == name
    await faulty.advance(0)
    assert await faulty.get(name) == content(0)


@pytest.mark.parametrize("head_start", range(0, 120, 4))
async def test_a_put_and_a_reference_at_any_point_of_a_sweep_are_safe(faulty, head_start):
    name = await faulty.put(content(0))
    await faulty.advance(0)
    faulty.clock.advance(GRACE)
    for _ in range(head_start):
        await asyncio.sleep(0)
    await faulty.refer_to(await faulty.put(content(0)))
    await faulty.outlast_grace()
    assert await faulty.get(name) == content(0)
    assert await faulty._sql("SELECT count(*) FROM blob_chunks") == 1


async def test_a_reference_that_is_still_only_in_memory_saves_its_value(faulty, monkeypatch):
    name, find = await faulty.put(content(0)), faulty.hub.reader.find
    await faulty.advance(0)

    async def refer_first(table, keys):
        monkeypatch.undo()
        await faulty.refer_to(name)  # After the sweep has read that nothing uses it.
        return await find(table, keys)

    monkeypatch.setattr(faulty.hub.reader, "find", refer_first)
    await faulty.advance(GRACE)
    assert len((await faulty.engine.list_jobs()).items) == 1
    assert await faulty.get(name) == content(0)


async def test_a_result_that_waited_out_a_long_outage_keeps_its_value(new_site):
    site = await new_site("sqlite").start()
    await site.engine.enqueue("work")
    (job,) = await site.engine.host.work.claim(WorkerProfile("worker", None, None), 1, 30, 0)
    name = await site.put(content(0))
    await site.stop()
    site.clock.advance(2 * GRACE)
    await site.start()
    await site.engine.host.work.report([Outcome(job.job_id, job.token, "completed", f'"{link(name)}"')])
    await site.outlast_grace()
    assert await site.get(name) == content(0)


async def test_an_upload_that_is_given_up_leaves_nothing(site):
    async def half():
        yield bytes(1 << 20)
        begun.set()
        await asyncio.Event().wait()

    begun = asyncio.Event()
    upload = asyncio.create_task(site.engine.host.blobs.write("default", "0" * 64, LONG, half()))
    await begun.wait()
    upload.cancel()
    await until(upload.done)
    await spin()
    await site.outlast_grace()
    assert await site.is_bare()
