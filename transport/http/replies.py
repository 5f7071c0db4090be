"""Values as JSON replies."""

from typing import Final

import orjson
from aiohttp import web

JSON_TYPE: Final = "application/json"


def dumps(value: object) -> bytes:
    """Takes views too. Every value in them has passed the codec, so none is changed on the way."""
    return orjson.dumps(value, None, orjson.OPT_UTC_Z)


def json_reply(value: object, status: int = 200) -> web.Response:
    return web.Response(body=dumps(value), status=status, content_type=JSON_TYPE)
