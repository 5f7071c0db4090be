"""Values in PostgreSQL wait for a synchronous standby as commits do, through a pooler too."""

import asyncio

from anyio.to_thread import run_sync

from tests.blobs.rig import LONG, content
from tests.persistence.postgres.test_standby import make_synchronous, until_true
from tests.persistence.postgres.test_standby import pair as pair
from tests.persistence.postgres.test_standby import seed as seed
from tests.pgbouncer import PgBouncer


async def test_a_value_is_on_the_standby_before_its_write_returns(pair, new_site):
    primary, standby = pair
    await make_synchronous(primary)
    with PgBouncer(primary, pool_mode="transaction") as pooler:
        site = await new_site(location=pooler.url(primary.url()) + "?lease=600").start()
        name = await site.put(content(0, LONG))
        place = (await site.hub.blobs.places())["table"]

        async def one_chunk():
            yield b"late"

        await run_sync(standby.stop)
        writing = asyncio.create_task(place.write("key", 4, one_chunk()))
        waits = "wait_event = 'SyncRep' AND application_name LIKE '%blobs%'"
        await until_true(primary, f"SELECT count(*) = 1 FROM pg_stat_activity WHERE {waits}")
        assert not writing.done()
        await run_sync(standby.start)
        await writing
        await site.stop()
    for step in (lambda: primary.stop("immediate"), standby.promote):
        await run_sync(step)
    promoted = await new_site(location=standby.url()).start()
    assert await promoted.get(name) == content(0, LONG)
    assert await promoted.held() == LONG + 4
