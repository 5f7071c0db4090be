"""Values on their way between clients, workers, followers and the leader."""

import asyncio
import socket
from hashlib import sha256

import aiohttp
import pytest
from callboard import AccessDenied, Engine, InvalidInput, Limits, Unavailable
from callboard.server import Credentials, Server
from callboard.transport.blobs import client as blob_client
from callboard.transport.rpc.connection import Connection
from callboard.transport.rpc.endpoint import check_endpoint
from callboard.transport.rpc.proxy import RemoteHost
from callboard.transport.rpc.retry import RepeatingHost
from callboard.workflow.blobs.names import BlobError, blob_name

from tests.actors.leader_rig import until
from tests.blobs.rig import LONG, TENANT, content

KEY, READER, STRANGER, WORKER = "key-of-default", "key-that-reads", "key-of-another", "token-of-workers"
LIMITS = Limits(value_bytes=LONG, request_bytes=100_000)


@pytest.fixture
async def leader(new_site):
    return await new_site("sqlite").start(limits=LIMITS)


@pytest.fixture
async def server(leader):
    """A follower, so that every stream is passed on."""
    credentials = Credentials(f"{KEY},{READER}:default:ro,{STRANGER}:another", worker_token=WORKER)
    async with Server(Engine(leader.location, limits=LIMITS), credentials, port=0) as server:
        yield server


@pytest.fixture
async def blobs_for(server):
    connections = []

    def connect(token, role="tenant"):
        connections.append(Connection(check_endpoint(server.url, token, role)))
        host = RemoteHost(connections[-1])
        return RepeatingHost(lambda: host).blobs

    yield connect
    for connection in connections:
        await connection.aclose()


@pytest.fixture
async def http(server):
    headers = {"Authorization": f"Bearer {KEY}"}
    async with aiohttp.ClientSession(f"{server.url}/api/v1/", headers=headers) as session:
        yield session


@pytest.mark.parametrize("size", [0, 30_000, LONG])
async def test_a_value_crosses_within_its_tenant(leader, blobs_for, size):
    data, client, worker = content(0, size), blobs_for(KEY), blobs_for(WORKER, "worker")
    name = await client.put("ignored", data)
    assert name == blob_name(TENANT, data) == await worker.put(TENANT, data)
    assert await blobs_for(READER).get("", name) == await worker.get(TENANT, name) == data
    assert await leader.held() == size
    for blobs, tenant in ((blobs_for(STRANGER), TENANT), (worker, "another")):
        with pytest.raises(BlobError, match="this tenant has no such value"):
            await blobs.get(tenant, name)
    assert await blobs_for(STRANGER).pin(TENANT, sha256(data).hexdigest()) is None
    with pytest.raises(AccessDenied, match="read-only"):
        await blobs_for(READER).put("", data)
    with pytest.raises(AccessDenied, match="worker token"):
        await blobs_for(STRANGER, "worker").get(TENANT, name)


@pytest.mark.parametrize("size", [30_000, LONG])
async def test_damage_reaches_the_client_as_its_cause(leader, blobs_for, size):
    name = await leader.put(content(0, size))
    await leader.replace(name, bytes(size))
    with pytest.raises(BlobError, match=f"{name} is damaged: its bytes do not match its hash"):
        await blobs_for(KEY).get("", name)


async def test_the_route_gives_a_values_bytes_and_never_as_a_page(leader, http):
    name = await leader.put(page := b"<script>alert(1)</script>")
    async with http.get(f"blobs/{name}") as reply:
        assert (await reply.read(), reply.content_type) == (page, "application/octet-stream")
        assert reply.headers["X-Content-Type-Options"] == "nosniff"
    async with http.head(f"blobs/{name}") as reply:
        assert (reply.status, reply.content_length) == (200, len(page))
    for wrong in (name[:-1] + "x", "0" * 64, "..%2F..%2Fstore_1.db", name + "0"):
        async with http.get(f"blobs/{wrong}") as reply:
            assert reply.status == 404
            assert "is missing" in (await reply.json())["error"]


@pytest.mark.filterwarnings("ignore:Sending a large body")
@pytest.mark.parametrize("size", [30_000, LONG])
async def test_an_upload_is_stored_only_under_its_own_hash(leader, http, size):
    data = content(0, size)
    query = {"sha256": sha256(data).hexdigest()}
    async with http.post("blobs", params=query, data=bytes(size)) as reply:
        assert reply.status == 400
        assert "do not match its hash" in (await reply.json())["error"]
    for _ in range(2):
        async with http.post("blobs", params=query, data=data) as reply:
            assert await leader.get((await reply.json())["name"]) == data


async def test_an_upload_past_the_limit_is_refused(leader, blobs_for):
    with pytest.raises(InvalidInput, match="value_bytes"):
        await blobs_for(KEY).put("", bytes(LONG + 1))
    assert await leader.is_bare()


@pytest.mark.parametrize("direction", ["write", "read"])
async def test_a_transfer_outlives_its_leader(leader, server, blobs_for, direction):
    data, client, cut_off = content(0, LONG), blobs_for(KEY), asyncio.Event()
    name = await leader.put(data) if direction == "read" else blob_name(TENANT, data)
    places = await leader.hub.blobs.places()
    place = places[places.current]
    read, write = place.read, place.write

    async def first_chunk_only(chunks):
        yield await anext(chunks)
        cut_off.set()
        await until(lambda: not leader.engine.is_open)

    place.read = lambda key, size: first_chunk_only(read(key, size))
    place.write = lambda key, size, chunks: write(key, size, first_chunk_only(chunks))
    transfer = asyncio.create_task(client.get("", name) if direction == "read" else client.put("", data))
    await cut_off.wait()
    await leader.stop()
    assert await transfer == (data if direction == "read" else name)
    assert await client.get("", name) == data
    assert server._engine.role == "leader"


@pytest.mark.parametrize("ending", ["closed", "stalled"])
async def test_an_upload_to_a_frozen_server_is_given_up(monkeypatch, ending):
    sent = []

    async def endless():
        while True:
            sent.append(None)
            yield bytes(1 << 20)

    if ending == "stalled":
        monkeypatch.setattr(blob_client, "LONGEST_STALL", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        connection = Connection(check_endpoint(f"http://127.0.0.1:{frozen.getsockname()[1]}", KEY, "tenant"))
        upload = asyncio.create_task(RemoteHost(connection).blobs.write("", "0" * 64, 1 << 30, endless()))
        if ending == "closed":
            await until(lambda: sent)
            await asyncio.sleep(0.05)  # For the socket's buffers to fill.
            await connection.aclose()
        await until(upload.done)
        await connection.aclose()
    with pytest.raises(Unavailable):
        upload.result()
