import os

import pytest

from tests.actors.leader_rig import leader_rig

slow = pytest.mark.skipif(not os.environ.get("CALLBOARD_TEST_SLOW"), reason="set CALLBOARD_TEST_SLOW=1")


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else tmp_path / "store.db"


@pytest.fixture
async def rig():
    async with leader_rig() as rig:
        yield rig


def give_up(why):
    (pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip)(why)
