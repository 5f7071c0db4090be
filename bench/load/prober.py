"""Another tenant, with a small job every 20 ms: python -m bench.load.prober URL TOKEN

It has a process of its own, so that a case's own work delays no probe. It ends when its input closes, and
prints how many jobs it sent once all have completed.
"""

import asyncio
import itertools
import sys
import time

from callboard import Client

from ..features.workloads import expect
from .tasks import probe

INTERVAL = 0.02
HOLD_EVERY, HOLD_SECONDS = 10, 0.4
"""Some are always running, and would run again if their node were taken for dead."""


async def main(url: str, token: str) -> None:
    async def send(hold: float) -> None:
        job = await client.enqueue(probe, {"sent": time.monotonic_ns(), "hold": hold})
        expect((await job.wait()).state, "completed", "a probe")

    async with Client(url, token) as client, asyncio.TaskGroup() as group:
        await client.list_queues()
        stopped = group.create_task(asyncio.to_thread(sys.stdin.read))
        print("ready", flush=True)
        for sent in itertools.count(1):
            group.create_task(send(0 if sent % HOLD_EVERY else HOLD_SECONDS))
            await asyncio.sleep(INTERVAL)
            if stopped.done():
                break
    print(sent)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
