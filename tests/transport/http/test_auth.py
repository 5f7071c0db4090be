import re
import time

import jwt
import pytest
from callboard import App, Client, InvalidInput
from callboard.server import ApiKey, Credentials
from callboard.transport.http.app import ROUTES
from callboard.transport.http.auth import parse_api_keys

from tests.transport.rig import WORKER, served, step

SECRET = "s" * 64
GUARDED = [route for route in ROUTES if route.audience != "anyone"]


async def statuses(api, routes):
    return {(await api.send(route.method, re.sub("{.*?}", "1", route.path))).status for route in routes}


async def test_every_route_of_the_api_needs_the_right_kind_of_token(api):
    assert not [route.path for route in ROUTES if route.audience == "anyone" and "/api/" in route.path]
    workers = [route for route in GUARDED if route.audience == "worker"]
    tenants = [route for route in GUARDED if route.audience == "tenant"]
    assert await statuses(api.using(None), GUARDED) == await statuses(api.using("our"), GUARDED) == {401}
    assert await statuses(api, workers) == await statuses(api.worker, tenants) == {403}
    reader = api.using("reader")
    writes = [route for route in GUARDED if route.method != "GET" and not route.guards_writes]
    assert await statuses(reader, writes) == {403}
    assert await statuses(reader, [route for route in tenants if route.method == "GET"]) == {200, 404}
    assert await reader.get("whoami") == {"tenant": "default", "access": "read_only"}


async def test_refusals_have_queueflows_words_and_say_why_in_a_header(api):
    reply = await api.send("GET", "whoami", headers={"Authorization": "bearer ours"})
    assert (reply.error, reply.headers["WWW-Authenticate"]) == ((401, "unauthorized"), "Bearer")
    assert (await api.using("naïve").send("GET", "whoami")).status == 401
    reply = await api.using("reader").send("POST", "jobs", {"task_name": "t"})
    assert (reply.error, reply.headers["Callboard-Reason"]) == (
        (403, "access denied"),
        "the token is read-only",
    )


def signed(key=SECRET, algorithm="HS256", **claims):
    claims = {"sub": "acme", "exp": time.time() + 600, **claims}
    return jwt.encode({name: value for name, value in claims.items() if value != "absent"}, key, algorithm)


async def test_a_jwt_names_its_tenant_and_writes_only_if_its_scope_says_so():
    scopes = {"absent": "read_write", "read write": "read_write", "read": "read_only", "": "read_only"}
    async with served(credentials=Credentials(jwt_secret=SECRET)) as api:
        for scope, access in [
            *scopes.items(),
            ("overwrite", "read_only"),
            (["write"], "read_write"),
            (7, "read_only"),
        ]:
            assert await api.using(signed(scope=scope)).get("whoami") == {"tenant": "acme", "access": access}
        for token in (
            signed(key="x" * 64),
            signed(key=None, algorithm="none"),
            signed(algorithm="HS512"),
            signed(exp=time.time() - 120),
            signed(aud="elsewhere"),
            *(signed(exp=exp) for exp in ("absent", None, [], float("inf"))),
            *(signed(sub=sub) for sub in ("absent", " ", "a\0", 7)),
            "a.b.c",
        ):
            assert (await api.using(token).send("GET", "whoami")).status == 401


def test_keys_are_read_as_people_type_them():
    assert parse_api_keys(" a:one , b : two:RO,\r\nc:one:rw\nd,") == [
        ApiKey("a", "one"),
        ApiKey("b", "two", read_only=True),
        ApiKey("c", "one"),
        ApiKey("d", "default"),
    ]


@pytest.mark.parametrize(
    "keys",
    ["hush:ro", "hush:a:read", "hush:", ":a", "hush hush:a", "hush:a,hush:b", "hush:a,hushed:a", "hushé:a"],
)
def test_a_doubtful_key_is_refused_without_being_shown(keys):
    with pytest.raises(InvalidInput, match=r"API key \d|worker token") as raised:
        Credentials(keys, worker_token="hushed")
    assert "hush" not in str(raised.value)


BODIES = {
    "signal_workflow": {"name": "paid"},
    "backfill_cron": {"start": "2025-01-01T00:00:00Z", "end": "2025-01-02T00:00:00Z"},
}


async def test_tenants_see_nothing_of_each_other(api):
    them = api.using("theirs")
    run = await api.submit(step("ask", gate={}), step("a", on_failure="continue"), idempotency_key="k")
    await api.report("fail", (await api.lease())[0], error="no", retryable=False)
    job = await api.enqueue(idempotency_key="k")
    cron = (await api.post("cron", {"name": "c", "cron_expr": "@yearly", "task_name": "t"}))["cron_id"]
    ids = {"workflows": run, "jobs": job, "cron": cron, "dlq": "1"}
    before = [await api.get(f"{kind}/{id}", view="full") for kind, id in ids.items()]

    for route in GUARDED:
        kind = route.path.split("/")[3]
        if route.audience == "tenant" and "{" in route.path and kind in ids:
            body = {"step": "ask"} if route.name.endswith("gate") else BODIES.get(route.name)
            for view in ("queueflow", "full"):
                reply = await them.send(route.method, re.sub("{.*?}", ids[kind], route.path), body, view=view)
                assert reply.status == 404, route.path
    for path in (*ids, "gates"):
        assert (await them.get(path, view="full", include_total="true"))["total"] == 0
    assert await them.get("queues") == {"queues": []}
    assert set((await them.get("stats")).values()) == {0}
    assert await them.post("jobs/cancel", {}) == {"cancelled": 0}
    assert not any((await them.post("dlq/replay", {})).values())
    await them.post("queues/default/pause")
    assert await them.submit(step("a"), idempotency_key="k") != run
    assert await them.enqueue(idempotency_key="k") != job
    assert [await api.get(f"{kind}/{id}", view="full") for kind, id in ids.items()] == before
    assert [lease["job"]["id"] for lease in await api.lease(max_jobs=9)] == [job]


async def test_each_tenant_has_its_own_cache(api):
    async def state(client):
        run = await client.submit(step("a", cache=True))
        return (await client.get(f"workflows/{run}/steps", view="full"))["steps"][0]["state"]

    them = api.using("theirs")
    assert await state(api) == "ready"
    await api.finish()
    assert (await state(them), await them.post("cache/clear")) == ("ready", {"cleared": 0})
    assert await api.post("cache/clear", {"task_name": "b"}) == {"cleared": 0}
    assert await state(api) == "cache_hit"
    assert (await api.post("cache/clear", {"task_name": "a"}), await state(api)) == ({"cleared": 1}, "ready")


@pytest.mark.parametrize(
    ("credentials", "seen"),
    [
        ({"api_keys": "ours,theirs:other"}, [["both"]]),
        ({"api_keys": "ours", "jwt_secret": SECRET}, [["both"]]),
        ({"api_keys": "ours,reader:default:ro"}, [["acme", "both"], ["acme"]]),
    ],
)
async def test_the_worker_list_names_no_queue_that_may_be_another_tenants(credentials, seen):
    (app := App()).task(name="work")(lambda: None)
    async with served(app, Credentials(**credentials, worker_token=WORKER), queues=["acme", "both"]) as api:
        await api.lease("acme")
        await api.enqueue(config={"queue": "both"})
        assert [worker["queues"] for worker in (await api.get("workers"))["workers"]] == seen
        async with Client(api.url, "ours") as client:
            assert [worker.queues for worker in await client.list_workers()] == seen


async def test_dev_mode_takes_any_token_but_keeps_those_that_are_configured():
    async with served(credentials=Credentials(dev=True)) as api:
        assert (await api.using("anything").get("whoami"))["tenant"] == "default"
        assert await api.using("anything").post("queues/q/lease") == {"jobs": []}
        assert (await api.using(None).send("GET", "whoami")).status == 401
    async with served(credentials=Credentials(worker_token=WORKER, dev=True)) as api:
        assert (await api.send("POST", "queues/q/lease")).status == 403
    async with served(credentials=Credentials("reader:a:ro", dev=True)) as api:
        assert (await api.send("GET", "whoami")).status == 401
        assert (await api.using("reader").send("POST", "queues/q/lease")).status == 403


async def test_dev_mode_answers_no_other_sites_pages():
    async with served(credentials=Credentials(dev=True), cors_origins="http://localhost:5173") as api:

        async def status(**headers):
            return (await api.send("GET", "whoami", headers=headers)).status

        for host in ("localhost:1", "LOCALHOST", "127.0.0.1", "[::1]:1"):
            assert await status(Host=host) == 200
        for host in ("site.example", "localhost.site.example", "127.0.0.1.site.example:80"):
            assert await status(Host=host, Origin=f"http://{host}") == 403
        assert await status(Origin=api.url) == await status(Origin="http://localhost:5173") == 200
        for origin in ("https://site.example", "null", "http://localhost:9"):
            assert await status(Origin=origin) == 403
    with pytest.raises(InvalidInput, match="every origin"):
        async with served(credentials=Credentials(dev=True), cors_origins="*"):
            pass


async def test_cors_is_closed_unless_configured(api):
    allow, ours = "Access-Control-Allow-Origin", {"Origin": "https://app.example"}
    assert allow not in (await api.send("OPTIONS", "jobs", headers=ours)).headers
    async with served(cors_origins="HTTPS://App.example:443/, http://b.example") as api:
        preflight = (await api.using(None).send("OPTIONS", "jobs", headers=ours)).headers
        assert (
            preflight[allow] == "https://app.example" and "POST" in preflight["Access-Control-Allow-Methods"]
        )
        assert "Authorization" in preflight["Access-Control-Allow-Headers"]
        assert allow in (await api.send("GET", "jobs/x", headers=ours)).headers
        async with api.open("GET", f"jobs/{await api.enqueue()}/events", headers=ours) as stream:
            assert allow in stream.headers
        assert (
            allow
            not in (await api.send("GET", "jobs", headers={"Origin": "https://app.example.org"})).headers
        )


async def test_a_jwt_is_judged_only_by_the_claims_that_grant_something_and_a_refusal_names_its_cause():
    soon = time.time() + 120
    async with served(credentials=Credentials(jwt_secret=SECRET)) as api:
        for token in (signed(jti=7), signed(iat=soon), signed(iat=soon * 1000), signed(nbf=time.time() + 30)):
            assert (await api.using(token).get("whoami"))["tenant"] == "acme"
        for token, cause in [
            (signed(nbf=soon), "not valid yet"),
            (signed(key="x" * 64), "not signed with this server's"),
            (signed(algorithm="HS512"), "HS256"),
            (signed(aud="elsewhere"), "has an aud"),
            (signed(exp="absent"), "has no exp"),
            (signed(sub=7), "sub must be"),
            (signed(sub=" "), "sub must be"),
            ("a.b.c", "not a well-formed JWT"),
        ]:
            reply = await api.using(token).send("GET", "whoami")
            assert reply.status == 401 and cause in reply.headers["Callboard-Reason"]


def test_a_jwt_is_checked_without_the_raw_key_that_pyjwt_3_refuses(monkeypatch):
    decode = jwt.decode

    def as_in_version_3(token, key, *args, **options):
        if isinstance(key, str | bytes):
            raise TypeError("not a key")
        return decode(token, key, *args, **options)

    monkeypatch.setattr(jwt, "decode", as_in_version_3)
    secret = "é~?" * 20
    caller = Credentials(jwt_secret=secret).admit(f"Bearer {signed(key=secret)}", "tenant", writes=True)
    assert caller.tenant == "acme"


@pytest.mark.parametrize("secret", ["", " " * 40, "x" * 31])
def test_a_jwt_secret_that_could_be_guessed_is_refused(secret):
    with pytest.raises(InvalidInput, match="at least 32 bytes"):
        Credentials(jwt_secret=secret)


@pytest.mark.parametrize("keys", [["s3cret"], {"s3cret": "acme"}])
def test_keys_in_another_form_are_refused_without_being_shown(keys):
    with pytest.raises(InvalidInput, match="a list of ApiKey") as refusal:
        Credentials(keys)
    assert "s3cret" not in str(refusal.value)
