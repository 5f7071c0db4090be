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
def demo(fast: bool) -> None:
    """Run an example order, with live progress. It leaves nothing behind."""
    # The failure is planned, and the progress shows it.
    logging.getLogger("callboard.worker").setLevel(logging.ERROR)
    click.echo(_INTRODUCTION)
    asyncio.run(_run_order(pace=0 if fast else 1))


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
