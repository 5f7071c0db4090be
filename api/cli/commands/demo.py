"""`callboard demo`: its options. The engine is loaded only once it runs."""

import click

from ..options import PORT, option


@click.command()
@option("--fast", is_flag=True, help="Leave out the pauses that stand for calls to other services.")
@option("--serve", is_flag=True, help="Serve the dashboard, with sample runs that keep arriving.")
@option("--api-port", "--port", "port", type=PORT, default=0, help="The port for --serve.")
def demo(fast: bool, serve: bool, port: int) -> None:
    """Run an example order, with live progress. It leaves nothing behind."""
    from ..runners.demo import show_dashboard, show_order

    if serve:
        show_dashboard(port)
    else:
        show_order(pace=0 if fast else 1)
