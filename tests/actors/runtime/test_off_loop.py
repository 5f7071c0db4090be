import asyncio
import gc
import sys
import threading

import pytest
from callboard.actors.runtime import gc_tuning
from callboard.actors.runtime.off_loop import SWITCH_INTERVAL, off_loop
from callboard.workflow.json_pieces import IN_PIECES


def settings():
    return sys.getswitchinterval(), gc.get_threshold(), IN_PIECES.get()


async def test_python_gives_way_to_the_loop_only_while_there_is_work():
    with gc_tuning.relaxed_collector():
        usual = settings()
        interval, thresholds, in_pieces = await off_loop(0, settings)
        assert interval == pytest.approx(SWITCH_INTERVAL, abs=1e-6) and in_pieces
        assert thresholds[:2] == usual[1][:2] and (thresholds[2] > 10**9 or not usual[1][2])
        with pytest.raises(ZeroDivisionError):
            await off_loop(0, divmod, 1, 0)
        assert settings() == usual


async def test_large_work_does_not_wait_behind_huge_work():
    finish = threading.Event()
    huge = asyncio.gather(*(off_loop(10**8, finish.wait, 20) for _ in range(3)))
    await asyncio.sleep(0)
    await off_loop(10**5, finish.set)
    assert await huge == [True] * 3
