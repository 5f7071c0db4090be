"""The server or the store that a command acts on. The engine is imported only once a command runs."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

from ..workflow.errors import Conflict, InvalidInput, NotFound, StoreError
from .exits import Exit, Failure, failure_from
from .options import FILE, PEM_FILE, json_option, option, together, was_typed
from .output.terminal import say

if TYPE_CHECKING:
    from ..operations import Operations
    from ..workflow.definition.definition import Definition

T = TypeVar("T")

DEFAULT_STORE = "callboard.db"
ENGINE_OPTIONS = "callboard.engine_options"
"""A key of click's `meta`: by store, more keywords for the engine that a command opens on it."""

db_option = option("--db", type=FILE, metavar="STORE", help="A store's file, or a postgresql:// URL.")
_options = together(
    json_option,
    option("--url", metavar="URL", help="A server, such as http://localhost:8000."),
    option("--token", metavar="TOKEN", help="Its API key, or a JWT."),
    option("--tls-ca", type=PEM_FILE, help="PEM certificates to trust."),
    db_option,
    option("--tenant", metavar="NAME", help="Whose work to see in --db."),
)


class Target(NamedTuple):
    url: str | None
    token: str | None
    tls_ca: str | None
    db: str | None
    tenant: str | None

    def __repr__(self) -> str:
        return "<Target>"

    def _resolved(self) -> "Target":
        """Chooses between the server and the store. A typed option wins over an environment variable."""
        typed = set(filter(was_typed, self._fields))
        if self.url is not None and self.db is not None:
            if ("url" in typed) == ("db" in typed):
                both = "--url and --db" if "url" in typed else "CALLBOARD_URL and CALLBOARD_DB"
                raise Failure(f"{both} are both set: choose one with --url or --db")
            return self._replace(**{"db" if "url" in typed else "url": None})._resolved()
        if self.url is not None and "tenant" in typed:
            raise Failure("--tenant is for --db: on a server, the token decides the tenant")
        return self

    def _engine_options(self) -> dict[str, Any]:
        return dict(click.get_current_context().meta.get(ENGINE_OPTIONS, {}).get(self.db, {}))

    @asynccontextmanager
    async def open(self, *, create: bool = False) -> AsyncIterator["Operations"]:
        """With `create`, which commands that add work pass, a missing store is made."""
        url, token, tls_ca, db, tenant = self._resolved()
        if url is not None:
            from ..client import Client

            if not token:
                raise Failure("--url needs a token: give --token, or set CALLBOARD_TOKEN")
            async with Client(url, token, verify=tls_ca or True) as client:
                yield client
            return
        from ..actors.contract.service import DEFAULT_TENANT
        from ..engine import Engine

        if db is None and not os.path.exists(DEFAULT_STORE):
            raise Failure("name a server with --url, or a store with --db (or CALLBOARD_URL, CALLBOARD_DB)")
        store = DEFAULT_STORE if db is None else db
        missing = await why_no_store(store)
        if missing is not None and not (create and store != ":memory:"):
            raise missing
        tenant = DEFAULT_TENANT if tenant is None else tenant
        async with Engine(store, tenant=tenant, passive=True, **self._engine_options()) as engine:
            if missing is not None:
                say(f"Made a new store: {store_name(store)}")
            yield engine

    @asynccontextmanager
    async def open_for_either(
        self, file: str | None, name: str | None
    ) -> AsyncIterator[tuple["Operations", "Definition | str"]]:
        """As `open_for`, unless there is a registered workflow's name in the file's place."""
        if name is None:
            async with self.open_for(file or "") as opened:
                yield opened
        else:
            async with self.open() as engine:
                yield engine, name

    @asynccontextmanager
    async def open_for(self, file: str) -> AsyncIterator[tuple["Operations", "Definition"]]:
        """Also reads a workflow file: under a server's limits, or before a new store would be made."""
        from ..workflow.size_limits import DEFAULT_LIMITS
        from .loading import read_workflow

        limits = self._engine_options().get("limits", DEFAULT_LIMITS)
        definition = read_workflow(file, limits) if self._resolved().url is None else None
        async with self.open(create=True) as engine:
            yield engine, definition or read_workflow(file, engine.limits)


async def why_no_store(store: str) -> StoreError | None:
    """The error for a store that does not exist, or None if it does. Creates nothing."""
    from ..persistence.open import is_file, open_durable

    if is_file(store):
        path = os.path.expanduser(store)
        found = os.path.exists(path) and os.path.getsize(path)
        return None if found else StoreError(f"there is no store at {os.path.abspath(path)}")
    try:
        await (await open_durable(store, create=False)).close()
    except StoreError as error:
        if type(error) is not StoreError:
            raise
        return error
    return None


def store_name(store: str) -> str:
    """A name that is safe to print. A URL can hold a password in several places, so none is shown."""
    from ..persistence.open import is_file

    return store if is_file(store) else "the PostgreSQL database"


def with_target(command: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    """Adds the options that name a Target, and --json. The async command's first argument is the Target."""

    @wraps(command)
    def run(**values: Any) -> None:
        import asyncio

        asyncio.run(command(Target(*map(values.pop, Target._fields)), **values))

    return _options(run)


def with_engine(command: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    """`with_target`, where the command is given the open engine or client."""

    @wraps(command)
    async def opened(target: Target, **values: Any) -> None:
        async with target.open() as engine:
            await command(engine, **values)

    return with_target(opened)


def mention_if_alone(engine: "Operations") -> None:
    # A command's engine is passive, so it leads the store only if no other engine has it open.
    if getattr(engine, "role", None) == "leader":
        say("No engine is running on this store. The work goes on once one starts.")


async def for_each(things: Iterable[T], act: Callable[[T], Awaitable[None]]) -> None:
    """Carries on after an error, and then exits with the code of the first one."""
    code = int(Exit.OK)
    for thing in dict.fromkeys(things):
        try:
            await act(thing)
        except (NotFound, Conflict, InvalidInput) as error:
            failure = failure_from(error)
            failure.show()
            code = code or failure.exit_code
    if code:
        raise click.exceptions.Exit(code)
