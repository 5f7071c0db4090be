"""Lists in QueueFlow's shapes, with whole values, because its SDKs cannot load a reference."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

from aiohttp import web

from ...actors.values.views import View, has_tags, whole_as_json
from ...workflow.blobs.names import BlobError
from ...workflow.errors import Unavailable
from ..http.call import ApiCall
from ..http.replies import JSON_TYPE, dumps, dumps_off_loop


async def whole_page(
    call: ApiCall, page: dict[str, Any], key: str, show: Callable[[View], Awaitable[object]], load: bool
) -> object:
    """`page[key]` has views, which `show` puts in shape. The list is emptied."""
    views = deque[View](page[key])
    page.pop(key).clear()
    if not (load and any(map(has_tags, views))):
        return {key: [await show(view) for view in views], **page}
    # A page's values may add up to gigabytes, so only one item at a time is loaded.
    items = _items(call, views, show)
    first = await anext(items)  # Before the status is sent, so that an outage is usually a 503.
    reply = web.StreamResponse(headers={"Content-Type": JSON_TYPE})
    call.api.browsers.add_headers(call.request, reply)
    try:
        await reply.prepare(call.request)
        await reply.write(b"{%b:[%b" % (dumps(key), first))
        async for item in items:
            await reply.write(b"," + item)
        await reply.write(b"]," + dumps(page)[1:])
    except (ConnectionError, Unavailable):
        if (transport := call.request.transport) is not None:
            transport.abort()  # It is too late for a status, and the reply must not pass for complete.
    return reply


async def _items(
    call: ApiCall, views: deque[View], show: Callable[[View], Awaitable[object]]
) -> AsyncIterator[bytes]:
    while views:
        if has_tags(view := views.popleft()):
            with suppress(BlobError):  # It keeps its references, so that one lost value hides no other item.
                await whole_as_json(view, call.host.blobs, call.tenant)
            yield await dumps_off_loop(await show(view))
        else:
            yield dumps(await show(view))
