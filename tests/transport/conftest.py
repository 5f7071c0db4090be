import pytest

from tests.transport.rig import served


@pytest.fixture
async def api():
    async with served() as api:
        yield api
