import anyio
import pytest
from callboard import App, Workflow

from tests.behaviour.stage import finish, states


@pytest.fixture
def computed(app):
    computed = []

    @app.task
    async def fetch(source: str):
        computed.append(source)
        return source.strip()

    @app.task
    async def shout(fetched: str, mark: str = "!"):
        computed.append("shout")
        return fetched.upper() + mark

    return computed


def etl(**shout):
    workflow = Workflow("etl").step("fetched", "fetch", cache=True)
    return workflow.step("loud", "shout", after="fetched", **{"cache": True, **shout})


async def test_a_hit_makes_no_job_outlives_a_restart_and_ignores_what_is_not_read(computed, start):
    await finish(await start(), etl(), {"source": "a", "batch": 1})
    engine = await start()
    view = await finish(engine, etl(), {"source": "a", "batch": 2})
    assert states(view) == {"fetched": "cache_hit", "loud": "cache_hit"}
    assert (view.state, view.context["loud"], computed) == ("completed", "A!", ["a", "shout"])
    assert (await engine.list_jobs(run_id=view.id)).items == []


async def test_a_step_is_redone_when_something_that_it_reads_changes(computed, start):
    engine = await start()
    await finish(engine, etl(), {"source": "a"})
    for workflow, source, expected, result in [
        (etl(), " a ", ["completed", "cache_hit"], "A!"),
        (etl(), "b", ["completed", "completed"], "B!"),
        (etl(payload={"mark": "?"}), "b", ["cache_hit", "completed"], "B?"),
    ]:
        view = await finish(engine, workflow, {"source": source})
        assert (list(states(view).values()), view.context["loud"]) == (expected, result)


async def test_an_entry_expires_and_can_be_cleared_by_task(computed, start):
    engine = await start()

    async def outcomes(**shout):
        return list(states(await finish(engine, etl(**shout), {"source": "a"})).values())

    await outcomes(cache=0.01)
    await anyio.sleep(0.02)
    assert await outcomes() == ["cache_hit", "completed"]
    assert await engine.clear_cache("fetch") == 1
    assert await outcomes() == ["completed", "cache_hit"]
    assert await engine.clear_cache() == 2
    assert await outcomes() == ["completed", "completed"]


async def test_only_what_stands_is_kept_and_a_hit_is_not_undone(engine, stage):
    workflow = Workflow("w").step("book", "work", cache=True, compensate="undo")
    workflow.step("pay", "work", after="book")
    for broken, calls in [
        ({"book"}, ["book"]),
        ({"pay"}, ["book", "pay", "undo book"]),
        (set(), ["book", "pay"]),
        ({"pay"}, ["pay"]),
    ]:
        stage.broken, stage.calls = broken, []
        view = await finish(engine, workflow)
        assert stage.calls == calls
    assert (view.state, view.steps["book"].state) == ("failed", "cache_hit")


async def test_a_fan_out_of_cached_children_redoes_only_the_items_that_changed(computed, start):
    child = Workflow("file").step("fetched", "fetch", cache=True)
    workflow = Workflow("w").fan_out("each", child, items_from="files", item_key="source")
    engine = await start()
    await finish(engine, workflow, {"files": ["a", "b"]})
    view = await finish(engine, workflow, {"files": ["c", "b", "a"]})
    assert [result["fetched"] for result in view.context["each"]["results"]] == ["c", "b", "a"]
    assert sorted(computed) == ["a", "b", "c"]


async def test_a_new_version_of_a_task_is_a_miss(start):
    results = []
    for version in (1, 1, 2):
        app = App()
        app.task(name="price", version=version)(lambda: "same code")
        view = await finish(await start(app=app), Workflow("w").step("cost", "price", cache=True))
        results.append(view.steps["cost"].state)
    assert results == ["completed", "cache_hit", "completed"]
