"""Calls between machines are encrypted with no set-up."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import anyio
import pytest
from callboard import Engine, Peers, StoreError, Unavailable
from callboard.transport.peers.certificate import make_certificate

from tests.api.cluster.network_of_its_own import relay_to
from tests.api.cluster.test_peers import route_to_leader, stats_by

NAMED = Peers(advertise="127.1")
"""This leads to loopback, but as a name does, and a name could lead anywhere."""


async def test_at_default_settings_nothing_readable_crosses_a_network(postgres_url):
    apart = ["unshare", "--map-root-user", "--net"]
    if not all(map(shutil.which, ("unshare", "ip"))) or subprocess.run([*apart, "true"]).returncode:
        pytest.skip("needs network namespaces and iproute2")
    database = relay_to(lambda: asyncio.open_connection("127.0.0.1", urlsplit(postgres_url).port))
    script = Path(__file__).with_name("network_of_its_own.py")
    with tempfile.TemporaryDirectory() as folder:
        async with await asyncio.start_unix_server(database, f"{folder}/socket"):
            command = [*apart, sys.executable, script, postgres_url, f"{folder}/socket"]
            seen = json.loads((await anyio.run_process(command, stderr=None)).stdout)
    assert seen.pop("bytes") > 2000
    assert seen == {
        "roles": ["leader", "follower"],
        "came_back": True,
        "readable": [],
        "database_hears": True,
    }


async def test_each_epoch_has_its_own_certificate_and_no_other_is_accepted(postgres_url):
    async with Engine(postgres_url, peers=NAMED) as first, Engine(postgres_url, peers=NAMED) as second:
        old = await route_to_leader(postgres_url)
        await first.close()
        job = await second.enqueue("work")
        async with Engine(postgres_url) as third:
            assert (third.role, (await third.job(job.id).get()).state) == ("follower", "pending")
        new = await route_to_leader(postgres_url)
        assert "" != old.address.fingerprint != new.address.fingerprint != ""
        with pytest.raises(Unavailable, match="not the one that it published"):
            await stats_by(replace(new, address=replace(new.address, fingerprint=old.address.fingerprint)))
        with pytest.raises(Unavailable):
            await stats_by(replace(new, address=replace(new.address, fingerprint="")))


async def test_calls_that_stay_on_loopback_do_not_pay_for_it(postgres_url):
    async with Engine(postgres_url):
        assert (await route_to_leader(postgres_url)).address.fingerprint == ""


async def test_an_engine_that_could_not_encrypt_says_so_when_it_opens(postgres_url, monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(StoreError, match="pip install cryptography"):
        await Engine(postgres_url).start()


def test_where_the_key_must_pass_through_a_file_it_is_locked_and_then_deleted(tmp_path, monkeypatch):
    written, write_bytes = [], Path.write_bytes
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(
        Path, "write_bytes", lambda path, data: written.append(data) or write_bytes(path, data)
    )
    make_certificate()
    assert b"BEGIN ENCRYPTED PRIVATE KEY" in written[0] and list(tmp_path.iterdir()) == []


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
def test_on_linux_it_needs_no_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert len(make_certificate().fingerprint) == 64
