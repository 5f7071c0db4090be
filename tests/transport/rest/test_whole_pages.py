"""QueueFlow's SDKs cannot load a reference, so lists in its shapes have whole values."""

import aiohttp
import pytest
from callboard import Unavailable
from callboard.actors.contract.blobs import Blobs
from callboard.workflow.blobs.names import missing

from tests.transport.rig import step

ROWS = [{"n": n, "text": "x" * 30} for n in range(600)]


async def test_listed_jobs_are_whole_unless_the_view_is_full(api):
    ids = [await api.enqueue(payload={"rows": ROWS}), await api.enqueue(), await api.enqueue()]
    (lease,) = await api.lease()
    await api.report("complete", lease, result={"rows": ROWS})
    page = await api.get("jobs")
    assert page["jobs"] == [await api.get(f"jobs/{id}") for id in reversed(ids)]
    assert page["jobs"][2]["payload"] == page["jobs"][2]["result"] == {"rows": ROWS}
    assert page | {"jobs": []} == await api.get("jobs", load="false") | {"jobs": []}
    assert (await api.get("jobs", view="full"))["items"][2]["result"]["rows"]["$callboard"] == "large"


async def test_listed_runs_are_whole(api):
    await api.submit(step("first"), context={"rows": ROWS})
    assert (await api.get("workflows"))["workflows"][0]["context"] == {"rows": ROWS}
    (unloaded,) = (await api.get("workflows", load="false"))["workflows"]
    assert unloaded["context"]["rows"]["$callboard"] == "large"


async def test_a_lost_value_hides_no_job_and_an_outage_never_passes_for_a_whole_list(api, monkeypatch):
    async def get(self, tenant, name):
        raise fault

    await api.enqueue(payload={"rows": ROWS})
    monkeypatch.setattr(Blobs, "get", get)
    fault = missing("it")
    assert await api.get("jobs") == await api.get("jobs", load="false")
    fault = Unavailable("the disk is away")
    assert (await api.send("GET", "jobs")).status == 503
    await api.enqueue()
    with pytest.raises(aiohttp.ClientError):
        await api.get("jobs")
