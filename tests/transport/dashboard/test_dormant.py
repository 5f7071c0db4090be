from callboard import App, Engine


async def test_a_dormant_schedule_says_so_and_can_be_paused(page, visit, engine, expect, tmp_path):
    old = App("shop")
    old.schedule("report", "@daily", "echo")
    async with Engine(tmp_path / "store.db", old), Engine(tmp_path / "store.db", App("shop")):
        await visit("schedules")
        await expect(page.locator("tbody .badge")).to_have_text(["Dormant"])
        await page.get_by_role("button", name="Pause").click()
        await expect(page.locator("tbody .badge")).to_have_text(["Dormant", "Paused"])
