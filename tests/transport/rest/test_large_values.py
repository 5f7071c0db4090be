"""Plain HTTP callers and workers give and get whole values, unless they ask for references."""

from base64 import b64encode

from tests.transport.rig import step

TEXT, RAW = "x" * 50_000, b"\xff" * 50_000
BYTES = {"$callboard": "bytes", "base64": b64encode(RAW).decode()}
ESCAPED = {"$callboard": "object", "value": {"$callboard": "large"}}


async def test_a_job_is_leased_and_read_whole_or_by_reference(api):
    payload = {"text": TEXT, "raw": BYTES, "alike": ESCAPED}
    id = await api.enqueue(payload=payload)
    (lease,) = await api.lease()
    assert lease["job"]["payload"] == payload
    assert (await api.report("complete", lease, result={"raw": BYTES})).status == 204
    job = await api.get(f"jobs/{id}")
    assert (job["payload"], job["result"]) == (payload, {"raw": BYTES})

    (listed,) = (await api.get("jobs", load="false"))["jobs"]
    assert listed == await api.get(f"jobs/{id}", load="false")
    reference = listed["result"]["raw"]
    assert (reference["size"], listed["payload"]["raw"]) == (len(RAW), reference)
    assert (
        await api.send("POST", "jobs", {"task_name": "echo", "payload": {"raw": reference}})
    ).status == 400


async def test_a_runs_context_is_leased_and_read_whole(api):
    id = await api.submit(step("first"), context={"text": TEXT})
    (lease,) = await api.lease()
    assert lease["job"]["payload"]["_context"] == {"text": TEXT}
    assert (await api.get(f"jobs/{lease['job']['id']}"))["payload"]["_context"] == {"text": TEXT}
    await api.report("complete", lease, result=BYTES)
    assert (await api.get(f"workflows/{id}"))["context"] == {"text": TEXT, "first": BYTES}
    unloaded = (await api.get(f"workflows/{id}", load="false"))["context"]
    assert [each["$callboard"] for each in unloaded.values()] == ["large", "large"]
