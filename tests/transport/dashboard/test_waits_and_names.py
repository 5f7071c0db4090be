import re

from callboard import Workflow


async def test_the_timeline_says_which_step_held_the_run_up_and_that_it_waited(page, visit, engine, expect):
    await engine.pause_queue("mail")
    run = await engine.submit(Workflow("w").step("render", "echo").step("mail", "echo", queue="mail"))
    await visit(f"runs/{run.id}")
    sentence = page.get_by_text("The critical path takes")
    await expect(sentence).to_have_text(re.compile(r"100% of it in mail, which waited [\d.]+\s*m?s\.$"))


async def test_a_queue_whose_name_a_path_cannot_carry_is_paused(page, visit, engine, expect):
    await engine.enqueue("nobody's", queue="..")
    await visit("queues")
    await page.get_by_role("button", name="Pause", exact=True).click()
    await expect(page.get_by_role("button", name="Resume", exact=True)).to_be_visible()
    assert [(queue.name, queue.paused) for queue in await engine.list_queues()] == [("..", True)]
