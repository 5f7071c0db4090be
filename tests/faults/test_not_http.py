import asyncio
import logging

import pytest
from yarl import URL

from tests.transport.rig import served

POST = (
    b"POST /api/v1/jobs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer ours\r\n"
    b"Content-Type: application/json\r\n"
)


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"\x16\x03\x01\x02\x00\x01\x00\r\n\r\n",
        b"GET /health HTTP/9.x\r\n\r\n",
        b"GET /health HTTP/1.1\r\nno colon\r\n\r\n",
        b"GET /" + b"x" * 10_000 + b" HTTP/1.1\r\n\r\n",
        POST + b"Content-Length: many\r\n\r\n",
        POST + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
    ],
    ids=["TLS", "version", "header", "long line", "length", "chunk"],
)
async def test_a_request_that_is_not_http_gets_a_400_and_no_traceback(request_bytes, caplog):
    async with served() as api:
        reader, writer = await asyncio.open_connection(URL(api.url).host, URL(api.url).port)
        writer.write(request_bytes)
        assert (await reader.readline()).split()[1] == b"400"
        writer.close()
        assert (await api.get("/health"))["status"] == "healthy"
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []
