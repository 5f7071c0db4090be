"""`callboard demo`."""

import asyncio
import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from ..demo import app, order
from ..engine import Engine
from .exits import Exit, Failure
from .options import option
from .progress import follow, outcome
from .signals import Shutdown
from .terminal import show

_INTRODUCTION = """\
An order in six steps, on a temporary SQLite file. The first charge fails, and is retried.

  validate --+-- charge --+-- reserve --+-- confirm
             +-- fraud ---+             +-- ship
"""


@click.command()
@option("--fast", is_flag=True, help="Leave out the pauses that stand for calls to other services.")
@option("--serve", is_flag=True, help="Serve the dashboard, with sample runs that keep arriving.")
@option(
    "--api-port", "--port", "port", type=click.IntRange(0, 65_535), default=0, help="The port for --serve."
)
def demo(fast: bool, serve: bool, port: int) -> None:
    """Run an example order, with live progress. It leaves nothing behind."""
    if serve:
        # The failures are planned, and the dashboard shows them.
        logging.getLogger("callboard.worker").setLevel(logging.CRITICAL)
        return asyncio.run(_serve_samples(port))
    # The failure is planned, and the progress shows it.
    logging.getLogger("callboard.worker").setLevel(logging.ERROR)
    click.echo(_INTRODUCTION)
    asyncio.run(_run_order(pace=0 if fast else 1))


async def _serve_samples(port: int) -> None:
    from ..demo_serve import serve_samples

    def announce(link: str) -> None:
        show("Sample runs keep arriving until you press Ctrl-C.")
        show(f"Dashboard: {link}")

    with Shutdown() as shutdown, TemporaryDirectory(prefix="callboard-demo-") as folder:
        await shutdown.until(lambda: serve_samples(Path(folder, "demo.db"), port, announce))


async def _run_order(pace: float) -> None:
    with Shutdown() as shutdown, TemporaryDirectory(prefix="callboard-demo-") as folder:
        async with Engine(Path(folder, "demo.db"), app, drain_timeout=0) as engine:
            run = await engine.submit(order, {"order_id": 123, "pace": pace})
            await shutdown.until(lambda: follow(engine, run))
            view = await run.get()
            if not view.done:
                raise Failure("interrupted", shutdown.exit_code)
            if view.state != "completed":
                raise Failure(outcome(view), Exit.NOT_COMPLETED)
            analysis = await run.analyze()
    click.echo()
    show(f"{outcome(view)}. Critical path: {' > '.join(analysis.critical_path)}")
