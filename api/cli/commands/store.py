"""`callboard store`."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import click

from ..exits import Exit, Failure
from ..options import FILE, json_option, option
from ..output.terminal import say, show, show_json
from ..target import DEFAULT_STORE, db_option, store_name, why_no_store

T = TypeVar("T")


def _on_existing(db: str | None, work: Callable[[str], Awaitable[T]]) -> tuple[str, T]:
    """Runs `work` on a store that must exist. Returns the store's name and the result."""
    import asyncio

    location = DEFAULT_STORE if db is None else db

    async def run() -> T:
        if (missing := await why_no_store(location)) is not None:
            raise missing
        return await work(location)

    return store_name(location), asyncio.run(run())


def _fail_if_any(problems: list[str]) -> None:
    """One lost value is no reason to go without a copy of all the rest, but it must be noticed."""
    for line in problems:
        say(f"In the source, {line}")
    if problems:
        raise click.exceptions.Exit(Exit.NOT_COMPLETED)


@click.group()
def store() -> None:
    """Back up, check and copy the store that --db names, or else callboard.db."""


@store.command()
@click.argument("file", type=FILE)
@db_option
@json_option
def backup(file: str, db: str | None, as_json: bool) -> None:
    """Write the store to a new SQLite file.

    Engines may go on running. The file is a store itself, with every large value inside it: to restore it,
    open it or copy it.
    """
    from ...persistence import admin

    if file == "-":
        raise Failure("a backup cannot go to standard output: give a path to write it to")
    name, problems = _on_existing(db, lambda location: admin.backup(location, file))
    show_json({"backup": file}) if as_json else show(f"Backed up {name} to {file}")
    _fail_if_any(problems)


@store.command()
@db_option
@json_option
def check(db: str | None, as_json: bool) -> None:
    """Look for damage, and exit with 1 if there is any."""
    from ...persistence import admin

    name, problems = _on_existing(db, admin.check)
    if as_json:
        show_json({"sound": not problems, "problems": problems})
    else:
        for line in problems or [f"Found nothing wrong with {name}"]:
            show(line)
    if problems:
        raise click.exceptions.Exit(Exit.NOT_COMPLETED)


@store.command()
@db_option
@option("--to", type=FILE, metavar="STORE", required=True, help="A new file, or an empty PostgreSQL store.")
@option("--blobs", metavar="URL", help="Put the copy's large values in s3://bucket/prefix.")
@json_option
def copy(db: str | None, to: str, blobs: str | None, as_json: bool) -> None:
    """Copy everything, live runs too, into a new store.

    Stop every engine first. Afterwards run engines on only one of the two, or unfinished work is done twice.
    """
    from ...persistence import admin

    name, problems = _on_existing(db, lambda location: admin.copy(location, to, blobs=blobs))
    show_json({"copied": True}) if as_json else show(f"Copied {name} to {store_name(to)}")
    _fail_if_any(problems)
