import itertools
import os
import shutil
from contextlib import AsyncExitStack
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests import s3
from tests.blobs.rig import Site
from tests.persistence.conftest import new_location as new_location
from tests.persistence.conftest import shared_database as shared_database
from tests.pgbouncer import pgbouncer as pgbouncer

_prefixes = itertools.count(1)


def quick_folder():
    """In memory, if there is room. These tests flush thousands of times, and none of them cuts the power."""
    roomy = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 1 << 30
    return TemporaryDirectory(prefix="callboard-", dir="/dev/shm" if roomy else None)


@pytest.fixture
def tmp_path():
    with quick_folder() as folder:
        yield Path(folder).resolve()


@pytest.fixture(scope="session")
def s3_server():
    give_up = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
    if not s3.is_installed():
        give_up(s3.HOW_TO_GET_IT)
    if find_spec("obstore") is None:
        give_up("obstore is not installed: pip install -e '.[s3]'")
    with quick_folder() as folder, s3.S3Server(Path(folder)) as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """An unused prefix. Whatever the developer's own variables say, the client is given the test's server."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in s3_server.variables.items():
        monkeypatch.setenv(name, value)
    return f"s3://{s3.BUCKET}/test-{next(_prefixes)}"


@pytest.fixture
async def new_site(request, new_location):
    """`new_site(kind)` is an unused store, and `new_site(location=...)` one that exists."""
    async with AsyncExitStack() as stack:

        def new(kind=None, location=None):
            url = request.getfixturevalue("bucket") if kind == "s3" else None
            site = Site(location or new_location("sqlite" if url else kind), url)
            stack.push_async_callback(site.stop)
            return site

        yield new


@pytest.fixture(params=["sqlite", "postgres", "s3"])
async def site(request, new_site):
    return await new_site(request.param).start()
