"""`callboard run`."""

import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import anyio
import click

from ..actors.views import RunView
from ..app import App
from ..engine import Engine
from ..handles import RunHandle
from ..persistence.opening import is_file
from ..workflow.definition import Definition
from ..workflow.wording import suggest
from .exits import Exit, Failure
from .loading import load_app, missing_task, read_workflow
from .options import FILE, json_object, json_option, option, timeout_option
from .progress import follow, outcome, samples, waits
from .signals import Shutdown, run_hosting_handlers
from .terminal import output_to_stderr, say, show, show_json

_IN_MEMORY = ":memory:"


class _TasksOf(App):
    """One run from the command line must neither start an app's schedules nor change the stored ones."""

    def __init__(self, app: App) -> None:
        super().__init__("callboard run")
        self._tasks.update(app.tasks)


@click.command()
@click.argument("file", type=FILE, required=False)
@option("--app", "app_address", metavar="MODULE:APP", help="The tasks, found from the current directory.")
@option("--db", metavar="STORE", default=_IN_MEMORY, help="A file or a postgresql:// URL. Default: none.")
@option("--context", type=json_object, metavar="JSON", help="Values laid over the file's own context.")
@option("--approve", metavar="GATE", multiple=True, help="Approve this gate when it is reached. Repeatable.")
@option("--resume", metavar="RUN_ID", help="Carry on with a run in --db, and start none.")
@option("--idempotency-key", metavar="KEY", help="Carry on with the run that has this key, if there is one.")
@timeout_option
@option("--concurrency", type=click.IntRange(0), default=100, help="Handlers at once. Default: 100.")
@json_option
def run(
    file: str | None,
    app_address: str | None,
    db: str,
    context: dict[str, Any] | None,
    approve: tuple[str, ...],
    resume: str | None,
    idempotency_key: str | None,
    timeout: float | None,
    concurrency: int,
    as_json: bool,
) -> None:
    """Run the JSON or YAML workflow in FILE ("-" for standard input) to its end.

    \b
    Exit codes:
      0  the run completed         5  the store cannot be used
      1  it ended another way      6  it had not ended
      2  bad input, 3 not found    130, 143  SIGINT, SIGTERM
    """
    if resume is None and file is None:
        raise click.UsageError("give a workflow's FILE, or --resume")
    if resume is not None and (db == _IN_MEMORY or (is_file(db) and not Path(db).expanduser().exists())):
        raise Failure("--resume needs --db, with the store that has the run")
    if db == _IN_MEMORY and concurrency == 0:
        raise Failure("with --concurrency 0 and no --db, nothing could run the tasks")

    async def start(engine: Engine) -> RunHandle:
        if definition is None:
            handle = engine.run(resume or "")
            _check(await handle.definition(), app, approve, alone=False)
        else:
            handle = await engine.submit(definition, context, idempotency_key=idempotency_key)
            await _mention_others(engine, handle, definition.name)
        steps = (await handle.get()).steps
        for gate in dict.fromkeys(approve):
            if steps[gate].decision is None and steps[gate].ended_at is None:
                await handle.approve(gate, by="callboard run")
        return handle

    async def main() -> tuple[RunView, Failure | None]:
        with Shutdown() as shutdown:
            async with Engine(db, app, concurrency=concurrency) as engine:
                handle = await start(engine)
                show(f"Run {handle.id}")
                view, failure = await _attend(engine, handle, shutdown, timeout, alone=db == _IN_MEMORY)
                # After a timeout the caller wants to be gone, and running jobs are handed back at no cost.
                drain_timeout = 0 if failure and not shutdown.requested.is_set() else None
                await shutdown.drain(lambda: engine.close(drain_timeout), lambda: engine.close(0))
                return view, failure

    # Whatever the app prints must not end up inside the JSON.
    with output_to_stderr() if as_json else nullcontext():
        definition = None if resume is not None or file is None else read_workflow(file)
        app = _TasksOf(App() if app_address is None else load_app(app_address))
        if definition is not None:
            _check(definition, app, approve, alone=db == _IN_MEMORY)
        view, failure = run_hosting_handlers(main())
    if as_json:
        show_json(view)
    if failure is not None:
        raise Failure(f"{failure.message}. {_way_back(view, app_address, db)}", Exit(failure.exit_code))
    (say if as_json else show)(outcome(view))
    if view.state != "completed":
        raise click.exceptions.Exit(Exit.NOT_COMPLETED)


def _check(definition: Definition, app: App, approve: tuple[str, ...], alone: bool) -> None:
    gates = [spec.name for spec in definition.steps if spec.kind == "gate"]
    for gate in approve:
        if gate not in gates:
            raise Failure(f"--approve: the workflow has no gate {gate!r}{suggest(gate, gates)}")
    if problem := missing_task(definition, app):
        if alone:
            raise Failure(problem)
        say(f"The run will wait for another worker on this store, because {problem}")


async def _mention_others(engine: Engine, handle: RunHandle, name: str) -> None:
    page = await engine.list_runs(name=name, status="running", top_level=True, limit=2)
    for other in [each for each in page.items if each.id != handle.id][:1]:
        say(
            f"Run {other.id} of {name!r} is unfinished, and goes on too. --resume follows it and starts none."
        )


async def _attend(
    engine: Engine, handle: RunHandle, shutdown: Shutdown, timeout: float | None, alone: bool
) -> tuple[RunView, Failure | None]:
    """Gives the run, and why it was left if it has not ended."""
    why = f"the run had not ended after {timeout or 0:g} s"

    async def watch_for_dead_end() -> None:
        nonlocal why
        async for view in samples(handle, 0.25):
            if await _only_gates_remain(engine, view):
                why = "only a decision can move the run (see --approve)"
                tasks.cancel_scope.cancel()

    with anyio.move_on_after(timeout):
        async with anyio.create_task_group() as tasks:
            if alone:
                tasks.start_soon(watch_for_dead_end)
            await shutdown.until(lambda: follow(engine, handle))
            tasks.cancel_scope.cancel()
    view = await handle.get()
    if view.done:
        return view, None
    if shutdown.requested.is_set():
        return view, Failure("interrupted", shutdown.exit_code)
    reasons = "; ".join((await waits(engine, view) or view.waiting_for)[:5])
    return view, Failure(f"{why}: {reasons}" if reasons else why, Exit.UNFINISHED)


async def _only_gates_remain(engine: Engine, run: RunView) -> bool:
    """Whether the run waits for nothing but gates that have no timeout."""
    active = [step for step in run.steps.values() if step.status == "running" or step.state == "ready"]
    parents = {step.name for step in active if step.state != "waiting_approval"}
    if run.state != "running" or run.deadline_at or not active or any(step.due_at for step in active):
        return False
    if any(not (run.steps[name].child_id or run.steps[name].fan_out) for name in parents):
        return False
    unexplained, cursor = set(parents), None
    while parents:
        page = await engine.list_runs(parent_id=run.id, status="running", cursor=cursor)
        for child in page.items:
            if not await _only_gates_remain(engine, await engine.run(child.id).get()):
                return False
            unexplained.discard(child.parent_step or "")
        if (cursor := page.next_cursor) is None:
            break
    # The children were read one by one, so the run may have moved on meanwhile.
    return not unexplained and (not parents or (await engine.run(run.id).get()).steps == run.steps)


def _way_back(run: RunView, app_address: str | None, db: str) -> str:
    if db == _IN_MEMORY:
        return "Nothing was stored; with --db, a run can be resumed"
    # A URL may hold a password.
    store = shlex.quote(db) if is_file(db) else "URL"
    app = "" if app_address is None else f" --app {shlex.quote(app_address)}"
    return f"To carry on: callboard run --resume {run.id}{app} --db {store}"
