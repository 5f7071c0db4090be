"""`callboard run`: its options. The engine is loaded only once it runs."""

from typing import Any

import click

from ..options import FILE, context_option, json_option, option, timeout_option


@click.command()
@click.argument("file", type=FILE, required=False)
@option("--app", metavar="MODULE:APP", help="The tasks, found from the current directory.")
@option("--db", metavar="STORE", default=":memory:", help="A file or a postgresql:// URL.")
@context_option
@option("--approve", metavar="GATE", multiple=True, help="Approve this gate when it is reached. Repeatable.")
@option("--resume", metavar="RUN_ID", help="Carry on with a run in --db, and start none.")
@option("--idempotency-key", metavar="KEY", help="Carry on with the run that has this key, if there is one.")
@timeout_option
@option("--concurrency", type=click.IntRange(0), default=100, help="Handlers at once.")
@json_option
def run(**options: Any) -> None:
    """Run the JSON or YAML workflow in FILE ("-" for standard input) to its end.

    \b
    Exit codes:
      0  the run completed         5  the store cannot be used
      1  it ended another way      6  it had not ended
      2  bad input, 3 not found    130, 143  SIGINT, SIGTERM
    """
    from ..runners.run import RunArguments, run_workflow

    run_workflow(RunArguments(**options))
