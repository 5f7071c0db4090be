"""`callboard demo --serve`: a server on a temporary store, with sample work that keeps arriving."""

import asyncio
import math
import random
import secrets
from collections.abc import Callable
from itertools import count
from pathlib import Path

from ..engine import Engine
from ..server import Credentials, Server
from ..transport.dashboard.files import sign_in_link
from .tasks import app, documents, order, release, send_email

_KEPT_FOR = 3600


async def serve_samples(store: Path, port: int, announce: Callable[[str], None]) -> None:
    """Until it is cancelled. `announce` is given the link that signs in to the dashboard."""
    token = secrets.token_urlsafe(16)
    engine = Engine(store, app, concurrency=12, drain_timeout=0, retention=_KEPT_FOR)
    async with Server(engine, Credentials(token), port=port) as server:
        announce(sign_in_link(server.url, token))
        for second in count():
            await _arrive(engine, second)
            await asyncio.sleep(1)


async def _arrive(engine: Engine, second: int) -> None:
    """The first seconds bring one of everything."""
    number = 1000 + second
    if second < 4 or second % 3 == 0:
        total = 2890.0 if second % 120 == 1 else round(random.uniform(9, 400), 2)
        context = {"order_id": number, "total": total, "courier_down": second % 90 == 0}
        await engine.submit(order, context, idempotency_key=f"order-{number}")
    if second % 45 == 2:
        await engine.submit(documents, {"pages": 90 if second == 2 else random.randint(10, 50)})
    if second % 300 == 0:
        await engine.submit(release, {"tag": f"2.{second // 300}.0"})
    if second % 150 == 0:
        await engine.enqueue(send_email, {"to": f"full-{number}@example.com"})
        await engine.enqueue(send_email, {"to": f"reminder-{number}@example.com"}, delay=600)
    # In waves, so that the charts have a shape.
    readers = range(round(random.uniform(4, 8) * (1.2 + math.sin(second / 12))))
    await engine.enqueue_many(send_email, [{"to": f"reader-{reader}@example.com"} for reader in readers])
