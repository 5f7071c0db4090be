"""`manage.py callboard`: the `callboard` command, with the site's store and app filled in."""

from argparse import REMAINDER, ArgumentParser
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import asdict
from typing import Any, Final

import click
from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError

from ....cli import _Commands
from ....cli.exits import Failure
from ....cli.target import ENGINE_OPTIONS
from ....workflow.size_limits import DEFAULT_LIMITS
from ...conf import read_setting

_ABOUT_HTTP: Final = {
    *("host", "port", "api_keys", "jwt_secret", "worker_token", "dev", "cors_origins", "access_log"),
    *("tls_cert", "tls_key", "tls_client_ca", "mode"),
}
_WORKER_HELP: Final = """Run the site's tasks and schedules.

SIGINT or SIGTERM lets running tasks finish, and a second signal hands them back.
"""


def _site_options(command: str, subcommand: str = "") -> dict[str, Any]:
    """By the name of a command's parameter."""
    try:
        setting = read_setting()
    except ImproperlyConfigured as error:
        raise Failure(str(error)) from None
    options: dict[str, Any] = {"app": "callboard.django.worker:app"}
    if command not in ("serve", "worker", "run"):
        replays = (command, subcommand) == ("workflow", "check")
        return {"db": setting.store, "url": None} | (options if replays else {})
    if command == "run":
        return options
    usual = asdict(DEFAULT_LIMITS)
    limits = [f"{name}={n}" for name, n in asdict(setting.limits).items() if n != usual[name]]
    chosen = {"default_queue": setting.default_queue, "blobs": setting.blobs, "limits": limits}
    chosen |= {f"peer_{name}": value for name, value in asdict(setting.peers).items()}
    # What the setting leaves out can still come from a variable.
    options |= {name: value for name, value in chosen.items() if value and value != "default"}
    return options | {"store": setting.store} | ({"mode": "worker"} if command == "worker" else {})


def _with_defaults(command: click.Command, defaults: dict[str, Any]) -> click.Command:
    """A copy. A variable that was meant for plain `callboard` must not point it at another store."""
    command = copy(command)
    command.params = list(map(copy, command.params))
    for parameter in command.params:
        if isinstance(parameter, click.Option) and parameter.name in defaults:
            parameter.default, parameter.envvar = _constant(defaults[parameter.name]), None
            parameter.show_default = parameter.show_envvar = False
    if isinstance(command, click.Group):
        command.commands = {name: _with_defaults(each, defaults) for name, each in command.commands.items()}
    return command


def _constant(value: object) -> Callable[[], object]:
    return lambda: value


class _SiteCommands(_Commands):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for name in super().list_commands(ctx) if name not in ("demo", "completion")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name == "worker":
            return click.Command(cmd_name, help=_WORKER_HELP)
        return super().get_command(ctx, cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """A site's worker opens the store itself, so it is `serve` without the HTTP."""
        name = args[0]
        _, command, rest = super().resolve_command(ctx, ["serve" if name == "worker" else name, *args[1:]])
        assert command is not None
        command = _with_defaults(command, _site_options(*args[:2]))
        # With no worker running a command leads the store, so its own settings are the ones that apply.
        setting = read_setting()
        keywords = {key: getattr(setting, key) for key in ("default_queue", "blobs", "limits", "peers")}
        ctx.meta[ENGINE_OPTIONS] = {setting.store: keywords}
        if name == "worker":
            command.help = _WORKER_HELP
            for parameter in command.params:
                if isinstance(parameter, click.Option) and parameter.name in _ABOUT_HTTP:
                    parameter.hidden, parameter.envvar = True, None
        return name, command, rest


class Command(BaseCommand):
    help = "Run Callboard's worker, or any other of its commands, on this site's store."
    requires_system_checks = ()

    def run_from_argv(self, argv: list[str]) -> None:
        """Django has already acted on its own two options. All others are the subcommand's."""
        djangos = ArgumentParser(add_help=False, allow_abbrev=False)
        djangos.add_argument("--settings")
        djangos.add_argument("--pythonpath")
        self._run(djangos.parse_known_args(argv[2:])[1])

    def print_help(self, prog_name: str, subcommand: str) -> None:
        self._run(["--help"])

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("args", nargs=REMAINDER)

    def handle(self, *args: str, **_: Any) -> None:
        """For `call_command`, whose caller expects an exception and not an exit."""
        try:
            self._run(args)
        except SystemExit as exit:
            if exit.code:
                raise CommandError(f"callboard exited with code {exit.code}", returncode=exit.code) from None

    def _run(self, args: Sequence[str]) -> None:
        commands = _SiteCommands(help=self.help, context_settings={"help_option_names": ["-h", "--help"]})
        commands.main(list(args), "manage.py callboard")
