"""A program that embeds the engine: python -m bench.load.embedded STORE KEYS CONCURRENCY

It serves the API only so that a case can drive it as it does `callboard serve`.
"""

import asyncio
import sys

from callboard import Engine
from callboard.server import Credentials, Server

from .tasks import app


async def main(store: str, keys: str, concurrency: str) -> None:
    async with Server(Engine(store, app, concurrency=int(concurrency)), Credentials(keys), port=0) as server:
        print("Serving on", server.url, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
