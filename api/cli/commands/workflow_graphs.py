"""The `callboard workflow` commands that look at a workflow's graph, in a file or in a run."""

import os
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import click

from ...workflow.errors import InvalidInput
from ..exits import Exit, Failure
from ..options import FILE, json_option, option
from ..output.terminal import plural, say, show, show_json
from ..target import Target, with_engine, with_target

if TYPE_CHECKING:
    from ...operations import Operations

_run_or_file = click.argument("source", metavar="RUN_ID|FILE", type=FILE)


def _is_run_id(source: str) -> bool:
    from ...workflow.ids import ID_PATTERN

    return bool(ID_PATTERN.fullmatch(source)) and not os.path.exists(source)


@click.command()
@_run_or_file
@with_target
async def analyze(target: Target, source: str, as_json: bool) -> None:
    """Show where a run's time went, or a file's shape."""
    from ..loading import read_workflow
    from ..output.reports import show_analysis, show_shape

    if _is_run_id(source):
        async with target.open() as engine:
            return (show_json if as_json else show_analysis)(await engine.run(source).analyze())
    definition = read_workflow(source)
    if not as_json:
        return show_shape(definition)
    path = definition.critical_path().steps
    show_json({**definition.stats()._asdict(), "critical_path": path, "levels": definition.levels()})


@click.command()
@_run_or_file
@option("--format", type=click.Choice(["mermaid", "dot"]), default="mermaid")
@with_target
async def diagram(target: Target, source: str, format: Any, as_json: bool) -> None:
    """Print a file's graph, or a run's with its states."""
    from ..loading import read_workflow

    if _is_run_id(source):
        async with target.open() as engine:
            text = await engine.run(source).diagram(format)
    else:
        text = getattr(read_workflow(source), format)()
    if as_json:
        return show_json({"format": format, "diagram": text})
    for line in text.rstrip("\n").split("\n"):
        show(line)


@click.command()
@click.argument("run_id")
@with_engine
async def definition(engine: "Operations", run_id: str, as_json: bool) -> None:
    """Print a run's workflow, as `create` reads it."""
    show_json((await engine.run(run_id).definition()).to_wire())


@click.command()
@click.argument("files", metavar="FILE...", type=FILE, nargs=-1, required=True)
@option("--app", metavar="MODULE:APP", help="Also check that this app has every task.")
@json_option
def validate(files: tuple[str, ...], app: str | None, as_json: bool) -> None:
    """Check workflow files, with no server or store."""
    from ..loading import load_app, missing_task, read_workflow

    with redirect_stdout(sys.stderr):  # What the app prints must not end up inside the JSON.
        loaded = None if app is None else load_app(app)
    refused = False
    for file in files:
        try:
            found = read_workflow(file)
            if loaded is not None and (problem := missing_task(found, loaded)):
                raise Failure(f"{file}: {problem}")
        except (InvalidInput, Failure) as error:
            refused = True
            say(f"Error: {error}")
            if as_json:
                show_json({"file": file, "valid": False, "error": str(error)})
        else:
            if as_json:
                show_json({"file": file, "valid": True, "workflow": found.to_wire()})
            else:
                show(f"{file} is valid: workflow {found.name}, {plural(found.size.steps, 'step')}")
    if refused:
        raise click.exceptions.Exit(Exit.BAD_INPUT)
