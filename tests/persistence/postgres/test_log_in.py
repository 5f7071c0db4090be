"""Providers' URLs, TLS, and passwords that change."""

import asyncio
import shutil
import subprocess
import sys

import anyio
import pytest
from callboard import Engine, blocking
from callboard.persistence import admin
from callboard.persistence.open import open_store
from callboard.persistence.store import StoreUnavailable
from callboard.workflow.errors import InvalidInput, StoreError

from tests.persistence.postgres.test_store import refusal, until
from tests.postgres import Postgres


@pytest.fixture
def url(new_location):
    return new_location("postgres")


@pytest.fixture
def bare_url(postgres, url):
    return url.replace(f":{postgres.password}", "")


@pytest.fixture(scope="module")
def secure(postgres):
    """A server with a self-signed certificate for 127.0.0.1, and that certificate."""
    if shutil.which("openssl") is None:
        pytest.skip("needs the openssl command")
    with Postgres(durable=False) as server:
        make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
        make += " -addext subjectAltName=IP:127.0.0.1 -keyout server.key -out server.crt"
        subprocess.run(
            make.split(), cwd=server.folder / "data", check=True, capture_output=True, **server.account
        )
        server.configure(ssl="on")
        server.restart()
        yield server, server.folder / "data/server.crt"


async def test_other_drivers_urls_are_accepted(postgres, url, opened):
    await opened(
        url.replace("postgresql://", "postgresql+psycopg://")
        + "&gssencmode=disable&keepalives=1&keepalives_idle=30&tcp_user_timeout=9&channel_binding=prefer"
        + "&pgbouncer=true&connection_limit=1&supa=base-pooler.x&client_encoding=LATIN1&connect_timeout=0"
    )
    postgres.sql("""CREATE ROLE "me@example.com" SUPERUSER LOGIN PASSWORD 'hunter'""")
    store = await opened(f"postgresql://{url.partition('@')[2]}&user=me@example.com&password=hunter")
    assert await store.try_lead() == 1


@pytest.mark.parametrize(
    "asked",
    [
        "gssencmode=require",
        "require_auth=scram-sha-256",
        "requirepeer=postgres",
        "sslcertmode=require",
        "sslcrldir=/revoked",
        "channel_binding=require&sslmode=disable",
        "channel_binding=required",
    ],
)
async def test_protection_that_cannot_be_given_is_refused_by_name(url, asked):
    assert asked.partition("=")[0] in await refusal(f"{url}&{asked}")


@pytest.mark.parametrize("asked", ["ssl=true", "ssl=require", "requiressl=1", "channel_binding=require"])
async def test_a_url_that_asks_for_tls_never_goes_without(url, asked):
    assert "rejected SSL" in await refusal(f"{url}&{asked}")


async def test_channel_binding_is_met_by_checking_the_certificate_and_name(secure, opened, monkeypatch):
    server, certificate = secure
    await opened(server.url() + "?ssl=true")
    url = server.url() + "?sslmode=require&channel_binding=require"
    assert "channel_binding=require is met by checking" in await refusal(url, server.password)
    await opened(f"{url}&sslrootcert={certificate}")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))  # Now the system trusts it.
    await opened(url)
    await opened(server.url() + "?sslrootcert=system")
    assert "mismatch" in await refusal(url.replace("127.0.0.1", "localhost"))


async def test_an_engine_outlasts_refused_log_ins_and_asks_for_each_password(postgres, postgres_url):
    postgres.sql("CREATE ROLE rotated SUPERUSER LOGIN PASSWORD 'first'")
    url = postgres_url.replace(f"{postgres.user}:{postgres.password}", "rotated")
    token, given = "first", []

    async def password():
        given.append(token)
        if token is None:
            raise RuntimeError("the vault is sealed")
        return token

    async with Engine(url, password=password) as engine:
        await engine.enqueue("before")
        postgres.sql("ALTER ROLE rotated PASSWORD 'second'")
        postgres.sql("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = 'rotated'")
        during = asyncio.create_task(engine.enqueue("during"))
        for token in ("first", None):
            given.clear()
            await until(lambda token=token: given.count(token) >= 2)
        assert not during.done()
        token = "second"
        await during
        assert sorted(job.task for job in (await engine.list_jobs()).items) == ["before", "during"]


async def test_a_slow_password_is_kept_for_the_next_try(postgres, bare_url):
    answers = asyncio.Queue()
    answers.put_nowait(postgres.password)
    store = await open_store(bare_url, password=answers.get)
    try:
        with pytest.raises(StoreUnavailable):
            async with store._writer.use(0.1):
                pass
        answers.put_nowait(postgres.password)
        await until(answers.empty)
        assert await store.read_journal() == []
    finally:
        await store.close()


async def test_every_interface_takes_a_password(postgres, bare_url, tmp_path):
    def password():
        return postgres.password

    def enqueue():
        with blocking.Engine(bare_url, password=password) as engine:
            return engine.enqueue("task").id

    job_id = await anyio.to_thread.run_sync(enqueue)
    assert await admin.check(bare_url, password=postgres.password) == []
    await admin.backup(bare_url, tmp_path / "backup.db", password=password)
    await admin.copy(bare_url, bare_url + "_copy", password=password, target_password=password)
    listed = await anyio.run_process(
        [sys.executable, "-m", "callboard", "job", "list", "--json", "--db", bare_url + "_copy"],
        env={"CALLBOARD_DB_PASSWORD_COMMAND": f"echo {postgres.password}"},
    )
    assert job_id in listed.stdout.decode()


async def test_a_password_that_cannot_be_had_is_explained(bare_url, monkeypatch):
    for password, cause in [(lambda: 1 / 0, "raised ZeroDivisionError"), (lambda: b"x", "not bytes")]:
        with pytest.raises(StoreError, match=cause):
            await open_store(bare_url, password=password)
    with pytest.raises(InvalidInput, match="password must be"):
        await open_store(bare_url, password=1234)
    monkeypatch.setenv("CALLBOARD_DB_PASSWORD_COMMAND", "echo hunter; exit 3")
    assert "COMMAND exited with status 3" in await refusal(bare_url, "hunter")
