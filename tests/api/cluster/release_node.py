"""One process of a shop's old or new release: `python release_node.py STORE RELEASE CONCURRENCY`."""

import asyncio
import signal
import sys

from callboard import App, Engine


async def old_ship(order: int):
    return "dropped"


async def new_ship(order: int, carrier: str = "dropped"):
    return carrier


async def tick(release: str): ...


def shop(release):
    app = App("shop")
    app.task(name="ship", priority=len(release))(new_ship if release == "newer" else old_ship)
    app.task(tick)
    app.schedule("tick", "* * * * * *", "tick", payload={"release": release})
    for name in ("shared", f"{release} only"):
        app.schedule(name, "@yearly", "tick", payload={"release": release})
    return app


async def main(store, release, concurrency):
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    async with Engine(store, shop(release), concurrency=int(concurrency)) as engine:
        print(engine.role, flush=True)
        await stopping.wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
