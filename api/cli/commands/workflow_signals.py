"""`callboard workflow signal`."""

from typing import Any

import click

from ..options import FILE, duration, json_object, json_value, key_option
from ..output.terminal import show, show_json
from ..target import Target, mention_if_alone, with_target


# These options read no variable, since one that was set for another command would misdirect the signal.
@click.command()
@click.argument("words", metavar="[RUN_ID] NAME", nargs=-1, required=True)
@click.option("--data", type=json_value, metavar="JSON", help="The result of the step that reads it.")
@click.option("--key", metavar="KEY", help="Send it to this key's active run, and give no RUN_ID.")
@click.option("--hold", type=duration, metavar="TIME", help="With no active run, keep it for the next.")
@click.option("--start", type=FILE, help="With no active run, start this workflow file.")
@click.option("--start-name", metavar="NAME", help="Or start this registered workflow.")
@click.option("--context", type=json_object, metavar="JSON", help="The input of the run that it starts.")
@key_option
@with_target
async def signal(
    target: Target,
    words: tuple[str, ...],
    key: str | None,
    hold: float | None,
    start: str | None,
    start_name: str | None,
    context: dict[str, Any] | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Send a signal to a run, by its id or its key."""
    if len(words) != (2 if key is None else 1):
        raise click.UsageError("give a run's id and the signal's name, or --key and the name")
    if start is not None and start_name is not None:
        raise click.UsageError("give either --start or --start-name")
    starts = start is not None or start_name is not None
    if key is None and (hold is not None or starts):
        raise click.UsageError("--hold, --start and --start-name need --key")
    if context is not None and not starts:
        raise click.UsageError("--context needs --start or --start-name")
    name = words[-1]
    if key is not None and starts:
        from ...workflow.definition.call import BoundCall

        async with target.open_for_either(start, start_name) as (engine, read):
            call = BoundCall(await engine._registered(read) if isinstance(read, str) else read, context or {})
            run = await engine.signal(name, key=key, hold=hold, start=call, **options)
            mention_if_alone(engine)
    else:
        async with target.open() as engine:
            if key is None:
                await (run := engine.run(words[0])).signal(name, **options)
            else:
                run = await engine.signal(name, key=key, hold=hold, **options)
            mention_if_alone(engine)
    if as_json:
        return show_json({"run_id": run and run.id})
    show(
        f"Holding {name} for the next run with the key {key}"
        if run is None
        else f"Sent {name} to run {run.id}"
    )
