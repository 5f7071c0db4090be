"""The dashboard loads a large value only when it is asked to."""

from pathlib import Path


async def test_a_large_value_is_shown_by_its_size_and_saved_on_request(page, visit, engine, expect):
    scan, asked = b"\xff" * 50_000, []
    job = await engine.enqueue("nobody", {"scan": scan, "alike": {"$callboard": "large"}})
    page.on("request", lambda request: asked.append(request.url))
    await visit(f"jobs/{job.id}")
    await expect(page.get_by_role("group", name="Payload")).to_contain_text("50,000 bytes, stored apart")
    assert not any("/blobs/" in url for url in asked)
    async with page.expect_download() as download:
        await page.get_by_role("button", name="Save this value").click()
    assert Path(await (await download.value).path()).read_bytes() == scan
