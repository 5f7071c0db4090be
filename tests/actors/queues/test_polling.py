"""A job that polls with `Retry(count=False)` does not grow."""

from callboard.persistence.schema import ATTEMPTS
from callboard.persistence.store import Query


async def test_only_the_first_few_uncounted_attempts_and_the_latest_are_kept(rig):
    id = (await (await rig.start()).enqueue("poll", retry_delay=0)).id

    async def fail(error, counted=False):
        claimed = await rig.claim()
        await rig.report(claimed, "failed", error=error, retry_after=0, spends_retry=counted)
        return claimed[0].uncounted_retries

    async def errors():
        return [attempt.error for attempt in (await rig.engine.job(id).get()).attempts]

    for n in range(20):
        assert await fail(f"poll {n}") == n
    await fail("real", counted=True)
    first = [f"poll {n}" for n in range(5)]
    assert await errors() == [*first, "poll 19", "real"]
    await rig.start()
    assert await errors() == [*first, "poll 19", "real"]
    assert await fail("poll 20") == 20
    await rig.report(await rig.claim())
    await rig.evict()
    assert id not in rig.hub.jobs and await errors() == [*first, "real", "poll 20", None]
    assert len(await rig.store.select(Query(ATTEMPTS))) == 6
