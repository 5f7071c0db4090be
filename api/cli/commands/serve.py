"""`callboard serve`: its options. The engine and aiohttp are loaded only once it runs."""

from typing import Any

import click

from ..options import PEM_FILE, PORT, drain_timeout_option, duration, log_options, option, queue_names
from ..output.terminal import say

# QueueFlow's tuning flags. They mean nothing here, but accepting them lets its command lines run unchanged.
_IGNORED_FLAGS = (
    *("claim-batch", "janitor-batch", "janitor-interval-secs", "lease-grace-secs", "lease-secs"),
    *("max-db-connections", "reclaim-lease-secs", "retention-interval-secs", "worker-poll-secs"),
)


def _limit(text: str) -> tuple[str, int]:
    name, _, number = text.partition("=")
    if not number.strip().isdecimal():
        raise click.BadParameter(f"{text!r} is not NAME=NUMBER, such as value_bytes=8388608")
    return name.strip(), int(number)


@click.command(params=[click.Option([f"--{flag}"], hidden=True) for flag in _IGNORED_FLAGS])
@option(
    "--db",
    "--database-url",
    "store",
    metavar="STORE",
    default="callboard.db",
    help="A file, a postgresql:// URL or :memory:.",
)
@option("--app", metavar="MODULE:APP", help="Run this app's tasks and schedules in the server.")
@option("--host", default="127.0.0.1", help="The address to listen on.")
@option("--api-port", "--port", "port", type=PORT, default=8000, help="0 takes any free port.")
@option("--api-keys", metavar="KEYS", help="token:tenant or token:tenant:ro, separated by commas.")
@option("--jwt-secret", metavar="SECRET", help="Accept HS256 tokens, whose `sub` is the tenant.")
@option("--worker-token", metavar="TOKEN", help="The token of remote workers.")
@option("--dev", is_flag=True, help="Accept any token, on loopback only, and run echo, log, sleep and fail.")
@option(
    "--cors-origins", metavar="ORIGINS", default="", help="Sites whose pages may call, separated by commas."
)
@option("--tls-cert", type=PEM_FILE, help="Serve HTTPS with this PEM certificate chain.")
@option("--tls-key", type=PEM_FILE, help="Its private key, if that is in another file.")
@option("--tls-client-ca", type=PEM_FILE, help="Require client certificates that these authorities signed.")
@option("--peer-listen", metavar="HOST:PORT", help="On PostgreSQL, where this node listens while it leads.")
@option("--peer-advertise", metavar="HOST:PORT", help="What the other nodes connect to, if that differs.")
@option("--peer-tls-cert", type=PEM_FILE, help="A PEM certificate for calls between nodes, if not a new one.")
@option("--peer-tls-key", type=PEM_FILE, help="Its private key, if that is in another file.")
@option("--peer-lease", type=duration, help="How long a silent node keeps its jobs; 5 s on PostgreSQL.")
@option(
    "--mode",
    type=click.Choice(["all", "api", "worker"]),
    default="all",
    help="api runs no tasks; worker serves no HTTP.",
)
@option("--default-queue", default="default", help="The queue of jobs that name none.")
@option(
    "--queues",
    type=queue_names,
    metavar="NAMES",
    help="Run the app's tasks only from these, separated by commas.",
)
@option(
    "--concurrency",
    "--workers",
    "concurrency",
    type=click.IntRange(0),
    default=100,
    help="How many of the app's tasks run at once.",
)
@drain_timeout_option
@option(
    "--retention-hours",
    type=click.FloatRange(0, min_open=True),
    metavar="HOURS",
    help="Delete finished work that is older than this.",
)
@option("--max-batch", type=click.IntRange(1), help="The most jobs in one batch; 1,000 by default.")
@option("--limits", type=_limit, multiple=True, metavar="NAME=NUMBER", help="Change one of callboard.Limits.")
@option("--metrics-port", type=PORT, help="Serve Prometheus metrics at /metrics here.")
@option("--metrics-host", default="127.0.0.1", help="They cover every tenant.")
@option("--metrics-token", metavar="TOKEN", help="A bearer token that scrapes must carry.")
@option("--access-log", is_flag=True, help="Log every request.")
@log_options
def serve(**options: Any) -> None:
    """Serve the HTTP API, and run an app's tasks.

    With no API keys, JWT secret or --dev, the server makes tokens of its own and shows them. SIGINT or
    SIGTERM lets running tasks finish, and a second signal stops them.
    """
    from ..runners.serve import ServeArguments, run_server

    for flag in _IGNORED_FLAGS:
        if options.pop(flag.replace("-", "_")) is not None:
            say(f"--{flag} has no effect in Callboard.")
    run_server(ServeArguments(**options))
