"""Writing and reading, in each kind of place."""

import asyncio
import os
from hashlib import sha256
from pathlib import Path

import pytest
import zstandard
from callboard import Engine, InvalidInput, Limits, Unavailable
from callboard.actors.blobs.recent import KEPT_SECONDS
from callboard.actors.contract.blobs import chunks_of
from callboard.persistence.blobs import folder
from callboard.persistence.blobs.place import SMALL_BYTES
from callboard.workflow.blobs.names import BlobError, blob_name

from tests.blobs.rig import LONG, MEDIUM, TENANT, content


@pytest.mark.parametrize("kind", ["memory", "sqlite", "postgres", "pooled", "s3"])
async def test_a_value_is_stored_once_for_each_tenant(new_site, kind):
    site = await new_site(kind).start(limits=Limits(value_bytes=10_000_000))
    values = [b"", content(1), content(2, 1 << 20), content(3, 9_000_000 if kind == "s3" else LONG)]
    names = await asyncio.gather(*[site.put(data) for data in values * 3])
    assert names == [blob_name(TENANT, data) for data in values] * 3
    site.hub.blobs.recent.clear()
    assert [await site.get(name) for name in names[:4]] == values
    assert await site.held() == sum(map(len, values))

    with pytest.raises(BlobError, match="missing: this tenant has no such value"):
        await site.get(names[1], "another")
    assert await site.get(await site.put(values[1], "another"), "another") == values[1]
    assert await site.held() == sum(map(len, values)) + len(values[1])


@pytest.mark.parametrize("size", [30_000, LONG])
async def test_a_lost_or_damaged_value_says_so_and_is_mended_by_putting_it_again(site, size):
    data, other = content(1, size), await site.put(b"other")
    name = await site.put(data)
    for wrong, cause in (
        (data[:-1] + b"?", "damaged: its bytes do not match its hash"),
        (data[:1000], f"damaged: it has 1,000 bytes, not {size:,}"),
        (None, "missing: its bytes are not where the store put them"),
    ):
        await site.replace(name, wrong)
        with pytest.raises(BlobError, match=f"{name} is {cause}"):
            await site.get(name)
        assert await site.get(other) == b"other"
        assert await site.get(await site.put(data)) == data
    await site.replace(name, None)
    assert await site.get(await site.put(data)) == data  # Though no read has found it gone.
    await site.refer_to(name)
    await site.outlast_grace()
    assert await site.held() == size


async def test_a_small_value_goes_in_the_database_with_one_commit_of_its_row(new_site):
    site = await new_site("sqlite").start()
    await site.put(b"first")
    await site.settle()
    before = site.hub.journal.committed
    name = await site.put(data := content(0, SMALL_BYTES))
    assert (site.hub.journal.committed - before, site.files()) == (1, [])
    await site.put(content(0, SMALL_BYTES + 1))
    assert len(site.files()) == 1
    await site.start()
    assert await site.get(name) == data


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_small_text_is_stored_compressed_and_comes_back_as_it_was_given(new_site, kind):
    site, text = await new_site(kind).start(), str(list(range(15_000))).encode()
    name = await site.put(text)
    assert await site.held() < len(text) * 3 // 4
    frame = zstandard.compress(content(0))  # A user's own is not undone.
    other = await site.put(frame)
    await site.start()
    assert (await site.get(name), await site.get(other)) == (text, frame)
    assert await site.engine.host.blobs.pin(TENANT, sha256(text).hexdigest()) == name
    await site._sql("UPDATE blob_chunks SET data = substr(data, 1, 500)")
    with pytest.raises(BlobError, match="is damaged"):
        await site.get(name)
    assert await site.get(await site.put(text)) == text


async def test_a_value_just_written_is_not_taken_for_one_like_it_nor_trusted_for_long(new_site):
    site, data = await new_site("memory").start(), content(0)
    alike = data[:1000] + bytes(1000) + data[2000:]
    for tenant, each in ((TENANT, data), (TENANT, alike), ("another", alike), (TENANT, data)):
        assert await site.put(each, tenant) == blob_name(tenant, each)
    with pytest.raises(BlobError, match="this tenant has no such value"):
        await site.get(blob_name(TENANT, data), "another")
    await site._sql("DELETE FROM blob_chunks")
    site.clock.advance(KEPT_SECONDS)
    with pytest.raises(BlobError, match="its bytes are not where the store put them"):
        await site.get(blob_name(TENANT, data))


async def test_a_value_past_the_limit_is_refused_before_it_is_written(new_site):
    site = await new_site("memory").start(limits=Limits(value_bytes=1000))
    await site.put(bytes(1000))
    with pytest.raises(InvalidInput, match=r"1,001 bytes.*value_bytes"):
        await site.put(bytes(1001))
    assert await site.held() == 1000


async def test_files_are_flushed_with_their_folders_before_their_names_are_given(new_site, monkeypatch):
    site, flushed, flush = await new_site("sqlite").start(), [], folder.flush
    monkeypatch.setattr(folder, "flush", lambda fd: (flush(fd), flushed.append(os.fstat(fd).st_ino)))
    await site.put(b"opens the places")
    values = [*[content(seed, MEDIUM) for seed in range(12)], content(0, LONG)]
    write = site.engine.host.blobs.write  # `put` would hash them one after another.
    await asyncio.gather(*[write(TENANT, sha256(v).hexdigest(), len(v), chunks_of(v)) for v in values])
    seen, files = list(flushed), site.files()
    assert len(files) == 13
    for file in files:
        assert {path.stat().st_ino for path in (file, *file.parents[:4])} <= set(seen)
    assert files[0].parents[3] == Path(site.location).parent
    assert seen.count(files[0].parent.stat().st_ino) <= 3  # Concurrent writers share it.


async def test_a_place_that_cannot_be_written_fails_only_that_put(new_site):
    site = await new_site("sqlite").start()
    (obstacle := Path(f"{site.location}-blobs")).touch()
    with pytest.raises(Unavailable, match="-blobs cannot be used now"):
        await site.put(bytes(MEDIUM))
    await site.engine.enqueue("idle")
    obstacle.unlink()
    assert await site.get(await site.put(bytes(MEDIUM))) == bytes(MEDIUM)


async def test_wrong_keys_for_the_object_store_are_named_as_the_cause(new_site, monkeypatch):
    site = new_site("s3")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    await site.start()
    with pytest.raises(Unavailable, match=f"{site.url}.* cannot be used now: .*SignatureDoesNotMatch"):
        await site.put(b"value")


@pytest.mark.parametrize(
    "url", ["", "/tmp/x", "file:///x", "s3://", "s3://id:secret@b", "s3://b/../x", "s3://b?x", 7]
)
def test_a_wrong_place_is_refused_without_being_shown(url):
    with pytest.raises(InvalidInput, match="blobs must look like s3://bucket") as refusal:
        Engine(":memory:", blobs=url)
    assert "secret" not in str(refusal.value)
