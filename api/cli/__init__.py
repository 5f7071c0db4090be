"""The `callboard` command. A command's module is imported only when that command is used."""

import atexit
import errno
import gc
import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click

from ..actors.runtime.gc_tuning import relaxed_collector
from ..workflow.errors import CallboardError
from .exits import Exit, Failure, failure_from

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# Each command is the attribute of its own name in the module of its own name, or in one of _MODULES. The
# summaries stand here so that `--help` and completion import none of them.
COMMANDS = {
    "demo": "Run an example order, with live progress.",
    "run": "Run a JSON or YAML workflow to its end.",
    "serve": "Serve the HTTP API, and run an app's tasks.",
    "worker": "Run an app's tasks for a server.",
    "workflow": "Start, inspect and steer runs.",
    "job": "Enqueue, inspect and cancel jobs.",
    "dlq": "Inspect and replay dead letters.",
    "cron": "Start jobs and runs on a schedule.",
    "queue": "See backlogs, and pause and resume queues.",
    "workers": "List the workers that are attached.",
    "tasks": "List the tasks that have been declared.",
    "stats": "Count runs and jobs, by state.",
    "cache": "Clear cached step results.",
    "store": "Back up, check and copy a store.",
    "completion": "Set up completion in bash, zsh or fish.",
}
_MODULES = dict.fromkeys(("workers", "tasks", "stats", "cache"), "overview")


class _Commands(click.Group):
    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """As a whole process. Most of a short command's time goes on importing, which leaves no garbage."""
        # Python would walk every object once more as it exits. `load_app` takes this back.
        atexit.register(gc.freeze)
        with relaxed_collector():
            return super().__call__(*args, **keywords)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            from ..workflow.messages import show, suggest

            if ctx.resilient_parsing:
                return None
            ctx.fail(f"there is no command {show(cmd_name)}{suggest(cmd_name, COMMANDS)}")
        module = import_module(f".commands.{_MODULES.get(cmd_name, cmd_name)}", __name__)
        command: click.Command = getattr(module, cmd_name)
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        from click.shell_completion import CompletionItem

        names = [
            CompletionItem(name, help=COMMANDS[name]) for name in COMMANDS if name.startswith(incomplete)
        ]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def make_context(self, *args: Any, **keywords: Any) -> click.Context:
        _open_missing_streams()
        try:
            return super().make_context(*args, **keywords)
        except click.UsageError as error:
            raise failure_from(error) from None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            except BaseExceptionGroup as group:
                # A task group wraps what is raised inside it, which must not change how it is reported.
                error: BaseException = group
                while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
                    error = error.exceptions[0]
                raise error from error.__cause__
        except (CallboardError, TimeoutError, click.UsageError) as error:
            raise failure_from(error) from None
        except KeyboardInterrupt:
            raise Failure("interrupted", Exit.INTERRUPTED) from None
        except BrokenPipeError:
            _discard_output()
            raise click.exceptions.Exit(Exit.CLOSED_PIPE) from None
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            _discard_output()
            what = error.filename or "the output"
            raise Failure(f"cannot write {what}: {error.strerror}", Exit.UNAVAILABLE) from None


def _open_missing_streams() -> None:
    """Started with one closed, the process would give its number to a socket, and print into that."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode))


def _discard_output() -> None:
    """Python flushes once more as it exits, and would complain of the same thing."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="callboard", message="%(package)s %(version)s")
def main() -> None:
    """A durable workflow engine and job queue.

    A command's options can also be set by variables: --db is CALLBOARD_DB.
    """
