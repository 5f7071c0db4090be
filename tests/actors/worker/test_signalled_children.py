"""A service manager's signal reaches a handler's children as well as its worker."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.actors.worker_rig import working
from tests.transport.rpc.rig import until


def terminate_self():
    os.kill(os.getpid(), signal.SIGTERM)


def pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        executor.submit(terminate_self).result()


def command():
    subprocess.run("kill $$", shell=True, check=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("handler", [pool, command])
@pytest.mark.parametrize(("drains", "ending"), [(True, "released"), (False, "failed")])
async def test_the_failure_counts_only_if_no_drain_follows(handler, drains, ending):
    async with working(handler) as rig:
        job_id = rig.start()
        await until(lambda: rig.clock.alarms_set == 2)  # The timeout's, and then the wait for a drain.
        draining = asyncio.create_task(rig.worker.drain(30) if drains else asyncio.sleep(0))
        await asyncio.sleep(0)
        rig.clock.advance(1)
        assert (await rig.outcome(job_id)).ending == ending
        await draining
