"""Is run in an empty network namespace. Two engines meet there, and it prints what their packets gave away.

The database is outside, behind a Unix socket, and appears here at an address that is not loopback.
"""

import asyncio
import json
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from urllib.parse import urlsplit

ADDRESS = "192.0.2.1"
SECRET = "card 4111"
_IP = 0x0800


def relay_to(connect):
    async def pump(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()

    async def serve(from_client, to_client):
        from_server, to_server = await connect()
        await asyncio.gather(pump(from_client, to_server), pump(from_server, to_client))

    return serve


async def main(url, path):
    from callboard import Engine

    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", ADDRESS, "dev", "lo"], check=True)
    port, with_database, between_engines = urlsplit(url).port, bytearray(), bytearray()
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
    tap.bind(("lo", _IP))

    def overhear():
        packet = tap.recv(1 << 17)
        (with_database if port in struct.unpack_from("!HH", packet, 20) else between_engines).extend(packet)

    asyncio.get_running_loop().add_reader(tap, overhear)
    await asyncio.start_server(relay_to(lambda: asyncio.open_unix_connection(path)), ADDRESS, port)
    url = url.replace("127.0.0.1", ADDRESS)
    async with Engine(url) as leader, Engine(url) as follower:
        job = await (await follower.enqueue("work", {"note": SECRET})).get()
        seen = {"roles": [leader.role, follower.role], "came_back": job.payload == {"note": SECRET}}
    with suppress(BlockingIOError):
        tap.setblocking(False)
        while True:
            overhear()
    seen["readable"] = [text for text in (SECRET, "Bearer", "HTTP/1.1") if text.encode() in between_engines]
    # This test's database has no TLS, which shows that the tap would find the text.
    seen["database_hears"] = SECRET.encode() in with_database
    print(json.dumps({**seen, "bytes": len(between_engines)}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
