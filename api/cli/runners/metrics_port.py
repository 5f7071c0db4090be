"""The listener behind `callboard serve --metrics-port`. It is kept off the port that tenants use."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from aiohttp import hdrs, web
from prometheus_client import REGISTRY
from prometheus_client.aiohttp import make_aiohttp_handler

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


@asynccontextmanager
async def serve_metrics(engine: Engine, host: str, port: int, token: str | None) -> AsyncIterator[str]:
    """Yields the URL. The default registry has the process's metrics and the app's own too."""
    try:
        credentials = None if token is None else Credentials(worker_token=token)
    except InvalidInput:
        raise Failure("--metrics-token must be printable ASCII without spaces, and not empty") from None
    browsers = BrowserPolicy((), local_only=token is None and is_loopback(host))
    scrape, collector = make_aiohttp_handler(REGISTRY), EngineCollector(engine)

    async def answer(request: web.Request) -> web.StreamResponse:
        try:
            browsers.check(request)
            if credentials is not None:
                credentials.admit(request.headers.get(hdrs.AUTHORIZATION), "worker", False)
            return await scrape(request)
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
