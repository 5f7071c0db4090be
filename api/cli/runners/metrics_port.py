"""The listener behind `callboard serve --metrics-port`. It is kept off the port that tenants use."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio
from aiohttp import hdrs, web
from prometheus_client import REGISTRY, CollectorRegistry
from prometheus_client.aiohttp import make_aiohttp_handler
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ...engine import Engine
from ...metrics import EngineCollector
from ...server import listen, url_of
from ...transport.http.auth import Credentials
from ...transport.http.cors import BrowserPolicy
from ...transport.http.replies import PROTOCOL_LOG, failure_reply
from ...transport.peers.address import is_loopback
from ...workflow.errors import InvalidInput
from ..exits import Failure
from ..output.terminal import say
from .apart.app_metrics import Family, merged


class _WithChild(Collector):
    def __init__(self, changes: list[Family]) -> None:
        self._changes = changes

    def collect(self) -> list[Metric]:
        return merged(REGISTRY.collect(), self._changes)


@asynccontextmanager
async def serve_metrics(
    engine: Engine, host: str, port: int, token: str | None, of_child: Callable[[], Awaitable[list[Family]]]
) -> AsyncIterator[str]:
    """Yields the URL. The default registry has the process's metrics and the app's own too."""
    try:
        credentials = None if token is None else Credentials(worker_token=token)
    except InvalidInput:
        raise Failure("--metrics-token must be printable ASCII without spaces, and not empty") from None
    browsers = BrowserPolicy((), local_only=token is None and is_loopback(host))
    collector = EngineCollector(engine)

    async def answer(request: web.Request) -> web.StreamResponse:
        try:
            browsers.check(request)
            if credentials is not None:
                credentials.admit(request.headers.get(hdrs.AUTHORIZATION), "worker", False)
            registry = REGISTRY
            if changes := await of_child():
                registry = CollectorRegistry(auto_describe=True)
                registry.register(_WithChild(changes))
            return await make_aiohttp_handler(registry)(request)
        except Exception as fault:
            return failure_reply(fault)

    app = web.Application()
    app.router.add_get("/metrics", answer)
    runner = web.AppRunner(app, access_log=None, logger=PROTOCOL_LOG, shutdown_timeout=1)
    with listen(host, port) as listener:
        if token is None and not is_loopback(host):
            say("Whoever reaches the metrics port sees every tenant's queues. See --metrics-token.")
        REGISTRY.register(collector)
        try:
            await runner.setup()
            await web.SockSite(runner, listener).start()
            yield f"{url_of(listener)}/metrics"
        finally:
            REGISTRY.unregister(collector)
            with anyio.CancelScope(shield=True):
                await runner.cleanup()
