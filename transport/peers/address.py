"""Where a leader listens, as it is published in the store, and the sockets at either end."""

import asyncio
import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from ipaddress import IPv6Address, ip_address
from math import ceil
from pathlib import Path
from typing import Final, Self

import orjson

from ...workflow.errors import InvalidInput

BACKLOG: Final = 1024
_LONGEST_SOCKET_PATH: Final = 100


@dataclass(frozen=True, slots=True)
class Address:
    host: str = ""
    port: int = 0
    socket_name: str = ""
    """Instead of those, a Unix socket in the store's folder. Only its name: containers' paths differ."""
    fingerprint: str = ""
    """Of the leader's certificate, if it uses TLS. It is read from the store, so no CA is needed."""

    def text(self) -> str:
        return orjson.dumps(self).decode()

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            return cls(**orjson.loads(text))
        except (orjson.JSONDecodeError, TypeError):
            raise ConnectionError("its address is in a form that this release cannot read") from None

    def __str__(self) -> str:
        return self.socket_name or f"{self.host} port {self.port}"


@dataclass(frozen=True, slots=True)
class Certificate:
    context: ssl.SSLContext
    fingerprint: str

    @classmethod
    def load(cls, context: ssl.SSLContext, path: str | os.PathLike[str]) -> Self:
        """`context` serves the chain in that PEM file, whose first certificate is its own."""
        _, header, rest = Path(path).read_text("latin-1").partition(ssl.PEM_HEADER)
        if not header:
            raise InvalidInput(f"{path} has no line {ssl.PEM_HEADER}")
        first = header + rest.partition(ssl.PEM_FOOTER)[0] + ssl.PEM_FOOTER
        return cls(context, fingerprint(ssl.PEM_cert_to_DER_cert(first)))


def fingerprint(certificate: bytes) -> str:
    return sha256(certificate).hexdigest()


def is_loopback(host: str) -> bool:
    """Does not resolve names, since a name's owner could point it elsewhere later."""
    try:
        address = ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return ((isinstance(address, IPv6Address) and address.ipv4_mapped) or address).is_loopback


@contextmanager
def _short_path(folder: Path, name: str) -> Iterator[str]:
    """A socket's path may have about 100 bytes. On Linux, /proc gives an open folder a short path."""
    if len(os.fsencode(folder / name)) <= _LONGEST_SOCKET_PATH:
        yield str(folder / name)
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


def listen_in(folder: Path, name: str) -> tuple[socket.socket, Address]:
    """Listens on a Unix socket in `folder`, or on loopback if that is not possible."""
    if hasattr(socket, "AF_UNIX"):
        with suppress(OSError), _short_path(folder, name) as path:
            listener = socket.create_server(path, family=socket.AF_UNIX, backlog=BACKLOG)
            with suppress(OSError):
                os.chmod(path, 0o666)  # The folder's mode decides who gets in, and not this user's umask.
            return listener, Address(socket_name=name)
    listener = listen_on("127.0.0.1", 0)
    return listener, Address(*listener.getsockname())


def listen_on(host: str, port: int) -> socket.socket:
    # IPv4 sorts first, and is what every client tries for a name such as localhost.
    family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    both = host == "::" and socket.has_dualstack_ipv6()
    return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)


def probe_peer(sock: socket.socket, silence: float) -> None:
    """Has the kernel break an idle connection once the other machine has not answered for about that long.

    The other kernel answers for its process, so a busy process loses nothing.
    """
    every = ceil(silence / 4)
    settings = {
        "TCP_KEEPIDLE": every,
        "TCP_KEEPALIVE": every,  # What macOS calls the same.
        "TCP_KEEPINTVL": every,
        "TCP_KEEPCNT": 3,
        "TCP_USER_TIMEOUT": ceil(silence * 1000),
    }
    with suppress(OSError):  # A Unix socket has none of these, and needs none.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in settings.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


async def connect(address: Address, folder: Path | None) -> socket.socket:
    if address.socket_name and folder is not None:
        with _short_path(folder, address.socket_name) as path:
            return await _connected(socket.AF_UNIX, path)
    found = await asyncio.get_running_loop().getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    *others, last = sorted((family, place) for family, *_, place in found)
    for family, place in others:
        with suppress(OSError):
            return await _connected(family, place)
    return await _connected(*last)


async def _connected(family: int, place: str | tuple[object, ...]) -> socket.socket:
    sock = socket.socket(family)
    try:
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, place)
    except BaseException:
        sock.close()
        raise
    return sock
