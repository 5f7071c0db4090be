"""A TCP relay on loopback that counts what passes through it, and can lose replies."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit


class Relay:
    def __init__(self, server_url):
        self.port = urlsplit(server_url).port
        self.bytes = 0
        self.sent = bytearray()
        """What clients have sent, while `records` is set."""
        self.records = False
        self.loses = lambda request, reply: False
        """Is given a connection's latest request and a piece of its reply. True cuts the connection."""
        self._open = {}

    @property
    def connections(self):
        return len(self._open)

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024)
        self.url = f"http://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        for writer in self._open.values():
            writer.close()
        await asyncio.gather(*self._open)

    async def _serve(self, from_client, to_client):
        self._open[asyncio.current_task()] = to_client
        request = bytearray()

        def note_request(data):
            if data.startswith((b"POST ", b"GET ")):
                request.clear()
            request.extend(data)
            if self.records:
                self.sent += data

        try:
            with suppress(OSError):
                from_server, to_server = await asyncio.open_connection("127.0.0.1", self.port)
                await asyncio.gather(
                    self._pump(from_client, to_server, note_request),
                    self._pump(from_server, to_client, lambda data: self.loses(request, data)),
                )
        finally:
            to_client.close()
            del self._open[asyncio.current_task()]

    async def _pump(self, reader, writer, cuts):
        with suppress(OSError):
            while (data := await reader.read(1 << 20)) and not cuts(data):
                self.bytes += len(data)
                writer.write(data)
                await writer.drain()
        writer.close()
