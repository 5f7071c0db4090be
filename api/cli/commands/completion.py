"""`callboard completion`."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that makes a shell complete commands and options.

    \b
    In ~/.bashrc:                   eval "$(callboard completion bash)"
    In ~/.zshrc, after compinit:    eval "$(callboard completion zsh)"
    In ~/.config/fish/config.fish:  callboard completion fish | source
    """
    kind = get_completion_class(shell)
    assert kind is not None
    click.echo(kind(context.find_root().command, {}, "callboard", "_CALLBOARD_COMPLETE").source())
