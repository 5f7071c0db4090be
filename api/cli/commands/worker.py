"""`callboard worker`: its options. The app and aiohttp are loaded only once it runs."""

from typing import Any

import click

from ..options import PEM_FILE, drain_timeout_option, duration, log_options, option, queue_names


@click.command()
@click.argument("app", metavar="MODULE:APP", envvar="CALLBOARD_APP")
@option("--url", required=True, help="The server's address, such as http://localhost:8000.")
@option(
    "--token",
    required=True,
    envvar=["CALLBOARD_WORKER_TOKEN", "CALLBOARD_TOKEN"],
    help="The server's worker token.",
)
@option("--queues", type=queue_names, metavar="NAMES", help="Take jobs only from these, separated by commas.")
@option(
    "--concurrency", type=click.IntRange(1), default=100, help="How many tasks each process runs at once."
)
@option("--processes", type=click.IntRange(1, 1024), help="Run this many workers, and restart any that dies.")
@drain_timeout_option
@option(
    "--lease", type=duration, default="30", help="How long after this worker goes silent its jobs run again."
)
@option("--tls-ca", type=PEM_FILE, help="Trust these PEM certificates in place of the system's.")
@option(
    "--tls-client-cert",
    type=PEM_FILE,
    help="Show the server this PEM certificate, with its key in the same file.",
)
@log_options
def worker(**options: Any) -> None:
    """Run an app's tasks for a server.

    It waits for a server that is down. SIGINT or SIGTERM lets running tasks finish, and a second signal
    hands them back.
    """
    from ..runners.worker import WorkerArguments, run_worker

    run_worker(WorkerArguments(**options))
