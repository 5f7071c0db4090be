"""`callboard serve` as one of several nodes, and on a store that it cannot use."""

import asyncio
import subprocess
import sys

import aiohttp
import apsw
from callboard import Client, Engine, RemoteWorker, Workflow
from callboard.server import Credentials, Server

from tests.api.cluster.rig import PATIENCE, Holder, endings, hub_of, until
from tests.serving import API_KEY, CALLBOARD, WORKER_TOKEN, private_environment

OTHER_KEY = "key-of-another"
CREDENTIALS = ("--api-keys", f"{API_KEY}:default,{OTHER_KEY}:another", "--worker-token", WORKER_TOKEN)


async def test_a_following_node_serves_every_kind_of_caller_through_a_takeover(store, serve, monkeypatch):
    monkeypatch.setattr(Engine, "_preferred", True)  # Or it would give way to the node at once.
    holder = Holder()
    async with Engine(store) as leader:
        node = await asyncio.to_thread(serve, "--db", store, *CREDENTIALS, "--peer-listen", "127.0.0.1")
        async with (
            Client(node.url, OTHER_KEY) as client,
            RemoteWorker(node.url, WORKER_TOKEN, holder.app, queues=["default"], drain_timeout=0),
            aiohttp.ClientSession(node.url, raise_for_status=True) as http,
        ):
            as_worker, as_tenant = ({"Authorization": f"Bearer {key}"} for key in (WORKER_TOKEN, OTHER_KEY))

            async def lease():
                reply = await http.post("/api/v1/queues/q/lease", json={"wait_secs": 30}, headers=as_worker)
                return (await reply.json())["jobs"]

            held = await holder.hold(client)
            run = await client.submit(Workflow("w").gate("go").step("s", "work", after="go", queue="q"))
            stream = await http.get(f"/api/v1/workflows/{run.id}/events?view=full", headers=as_tenant)
            polling = asyncio.create_task(lease())
            await until(lambda: len(hub_of(leader).dispatcher.claims) == 2)
            assert (await leader.list_runs()).items == []
            await leader.close()

            await run.approve("go")
            (leased,) = await polling
            path, body = (
                f"/api/v1/jobs/{leased['job']['id']}/complete",
                {"lease_token": leased["lease_token"]},
            )
            await http.post(path, json=body, headers=as_worker)
            assert (await run.wait(PATIENCE)).state == "completed"
            text = await stream.text()
            assert text.count("\nid: ") + text.startswith("id: ") == len(await run.history())
            holder.released.set()
            assert endings(await held.wait(PATIENCE)) == ["completed"]


async def test_far_fetched_requests_get_the_same_answer_from_a_leader_and_a_follower(tmp_path):
    leader, follower = Engine(tmp_path / "store.db"), Engine(tmp_path / "store.db")
    async with (
        Server(leader, Credentials(API_KEY), port=0) as first,
        Server(follower, Credentials(API_KEY), port=0) as second,
        aiohttp.ClientSession(headers={"Authorization": f"Bearer {API_KEY}"}) as http,
    ):
        history = f"workflows/{(await leader.submit(Workflow('w').gate('go'))).id}/history"
        missing = [f"dlq/{10**30}", "jobs/%20", "workflows/a%00", "cron/" + "x" * 3000]
        clamped = ["activity?seconds=-5", "activity?seconds=1e30", f"{history}?after={10**30}"]
        for server in (first, second):
            replies = [await http.get(f"{server.url}/api/v1/{path}") for path in missing + clamped]
            assert [reply.status for reply in replies] == [404] * len(missing) + [200] * len(clamped)


async def test_the_servers_own_tasks_are_the_same_whichever_process_leads(tmp_path):
    async with Engine(tmp_path / "store.db") as leader, Engine(tmp_path / "store.db", Holder().app):
        assert [task.name for task in await leader.service.list_tasks(served_here=True)] == ["hold"]


def refusal(folder, store, command=CALLBOARD):
    done = subprocess.run(
        [*command, "serve", "--db", store, "--api-port", "0", *CREDENTIALS],
        cwd=folder,
        env=private_environment(folder),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    (line,) = (done.stdout + done.stderr).splitlines()
    assert done.returncode == 5 and "hunter2" not in line
    return line


def test_a_wrong_url_is_one_line_without_the_password(tmp_path, postgres):
    assert "authentication failed" in refusal(tmp_path, postgres.url().replace(postgres.password, "hunter2"))


def test_a_missing_extra_is_one_line(tmp_path, postgres):
    without = (sys.executable, "-c", "import sys; sys.modules['asyncpg'] = None; " + CALLBOARD[2])
    assert "postgres extra" in refusal(tmp_path, postgres.url().replace("throwaway", "hunter2"), without)


def test_a_missing_permission_is_one_line(tmp_path, postgres, postgres_url):
    postgres.sql("CREATE ROLE mere_guest LOGIN PASSWORD 'hunter2'")
    url = postgres_url.replace(f"{postgres.user}:{postgres.password}", "mere_guest:hunter2")
    assert "permission denied" in refusal(tmp_path, url)


async def test_a_newer_format_is_one_line(tmp_path):
    async with Engine(tmp_path / "store.db"):
        pass
    connection = apsw.Connection(str(tmp_path / "store.db"))
    connection.execute("PRAGMA user_version = 999")
    connection.close()
    assert "format 999" in refusal(tmp_path, "store.db")
