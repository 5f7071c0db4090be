"""Backups, copies and checks, and stores that change their place."""

import shutil
import subprocess
from pathlib import Path

import pytest
from callboard import StoreError
from callboard.persistence import admin
from callboard.persistence.schema import BLOBS
from callboard.persistence.store import Query
from callboard.workflow.blobs.names import blob_name, link

from tests.actors.leader_rig import until
from tests.blobs.rig import LONG, TENANT, content, objects
from tests.serving import CALLBOARD

VALUES = [content(0), content(1, LONG), content(2)]


async def fill(site):
    """The last value is known only to the journal."""
    names = []
    for data in VALUES:
        await site.hub.journal.checkpointed()
        names.append(await site.put(data))
        await site.refer_to(names[-1])
    return names


async def settled_in(site):
    await site.start()
    await until(lambda: site.hub.blobs.whereabouts.all_there)
    await site.outlast_grace()
    return site


async def empty(site):
    await site.start(retention=1)
    for job in (await site.engine.list_jobs()).items:
        await site.engine.service.cancel_job(job.id)
    await site.outlast_grace()
    assert await site.rows() == []


async def test_a_backup_of_a_running_store_is_one_file_with_every_value(site, new_site, tmp_path):
    names = await fill(site)
    (tmp_path / "vault").mkdir()
    assert await admin.backup(site.location, tmp_path / "vault/backup.db") == []
    assert [path.name for path in (tmp_path / "vault").iterdir()] == ["backup.db"]
    await empty(site)
    assert await site.is_bare()

    restored = new_site(location=shutil.copy(tmp_path / "vault/backup.db", str(tmp_path / "restored.db")))
    assert await admin.check(restored.location) == []
    await settled_in(restored)
    assert [await restored.get(name) for name in names] == VALUES
    assert [file.stat().st_size for file in restored.files()] == [LONG]
    assert await restored.held() == LONG + 60_000


@pytest.mark.parametrize(
    "kinds", [("sqlite", "postgres"), ("postgres", "s3"), ("s3", "sqlite"), ("s3", "s3")], ids="-".join
)
async def test_a_copy_has_values_of_its_own(new_site, kinds):
    source, target = map(new_site, kinds)
    names = await fill(await source.start())
    await source.stop()
    assert await admin.copy(source.location, target.location, blobs=target.url) == []
    await empty(source)
    await target.start(blobs=None)
    await target.outlast_grace()
    assert [await target.get(name) for name in names] == VALUES
    assert {row.place.startswith("s3://") for row in await target.rows()} == {bool(target.url)}
    await empty(target)
    assert await target.is_bare()


async def test_a_copy_that_fails_leaves_no_values_behind(new_site, monkeypatch):
    source, target = new_site("sqlite"), new_site("sqlite")
    await fill(await source.start())
    await source.stop()

    async def disturbed(store, epoch):
        async for part in store.export():
            yield part
        raise StoreError("disturbed")

    monkeypatch.setattr(admin, "_export_undisturbed", disturbed)
    with pytest.raises(StoreError, match="disturbed"):
        await admin.copy(source.location, target.location)
    assert await (await target.start()).is_bare()


async def test_a_file_copied_by_hand_takes_its_own_objects_and_never_deletes_the_originals(
    new_site, tmp_path
):
    original = await new_site("s3").start()
    names = await fill(original)
    await original.stop()
    copied = await settled_in(new_site(location=shutil.copy(original.location, str(tmp_path / "copied.db"))))
    assert len(await objects(original.url).list_async().collect_async()) == 2 * len(VALUES)
    assert [await copied.get(name) for name in names] == VALUES
    await empty(copied)
    await original.start()
    assert [await original.get(name) for name in names] == VALUES
    assert await original.held() == LONG + 60_000


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_a_store_that_is_given_a_bucket_moves_its_values_there_and_remembers_it(new_site, bucket, kind):
    site = await new_site(kind).start()
    names = await fill(site)
    site.url = bucket
    await settled_in(site)
    await site.start(blobs=None)
    await site.put(b"new")
    assert [await site.get(name) for name in names] == VALUES
    assert len(await objects(bucket).list_async().collect_async()) == len(VALUES) + 1
    assert await site.held() == LONG + 60_000 + 3


async def test_check_and_backup_name_each_value_that_is_lost_and_needed(site, new_site, tmp_path):
    names = await fill(site)
    assert await admin.check(site.location) == []
    await site.replace(names[0], None)
    await site.replace(names[1], bytes(LONG))
    await site.replace(await site.put(b"nothing refers to this"), None)
    problems = await admin.check(site.location)
    assert sorted(line.partition(":")[0] for line in problems) == sorted(
        [f"the large value {names[0]} is missing", f"the large value {names[1]} is damaged"]
    )
    assert sorted(await admin.backup(site.location, tmp_path / "backup.db")) == sorted(problems)
    restored = await new_site(location=str(tmp_path / "backup.db")).start()
    assert await restored.get(names[2]) == VALUES[2]


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_check_names_a_reference_whose_value_has_no_row_but_not_a_users_text(new_site, kind):
    site = await new_site(kind).start()
    await site.engine.enqueue("idle", {"note": link("0" * 64), "kept": content(1)})
    await site.engine.enqueue("idle", {"lost": content(0)})
    assert await admin.check(site.location) == []
    await site.hub.journal.delete(Query(BLOBS, [("id", "=", name := blob_name(TENANT, content(0)))]))
    assert await admin.check(site.location) == [
        f"the large value {name} is missing: a row refers to it, but the store has no record of it"
    ]


async def test_the_backup_command_fails_if_a_value_is_lost_but_keeps_the_rest(new_site, tmp_path):
    site = await new_site("sqlite").start()
    names = await fill(site)
    await site.replace(names[0], None)
    command = [*CALLBOARD, "store", "backup", "--db", site.location, "backup.db"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"In the source, the large value {names[0]} is missing" in done.stderr
    assert Path(tmp_path, "backup.db").stat().st_size > LONG
