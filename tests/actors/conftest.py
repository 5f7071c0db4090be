import pytest

from tests.actors.leader_rig import leader_rig


@pytest.fixture
async def rig():
    async with leader_rig() as rig:
        yield rig
