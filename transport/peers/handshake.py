"""How a follower connects: the leader and then the follower prove that they know the epoch's secret.

The secret itself is never sent, and a follower sends only a nonce until the leader has proved itself.
"""

import asyncio
import hmac
import secrets
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from math import inf
from pathlib import Path
from typing import Final, NamedTuple

from .address import Address, connect

_NONCE_BYTES: Final = 16
_PROOF_BYTES: Final = 32
_HELLO: Final = struct.Struct("!Bdd64p")
WELCOME: Final = b"+"
GIVING_WAY: Final = b"-"
HEIR: Final = b"h"
"""From the leader, on a follower's line: a process that is preferred as leader is among the followers."""
NO_HEIR: Final = b"n"


class Purpose(IntEnum):
    CALLS = 1
    """The connection goes on as HTTP."""
    FOLLOW = 2
    """It stays open and silent, so that each end learns at once when the other has gone."""
    FOLLOW_PASSIVELY = 3
    FOLLOW_AS_HEIR = 4
    """The caller is preferred as leader."""


class Hello(NamedTuple):
    purpose: int
    retention: float = inf
    silence: float = 3.0
    """Seconds without an answer from the caller's machine, after which it counts as cut off."""
    engine_id: bytes = b""


class GivingWay(ConnectionError):
    """The leader is stepping down for the caller."""


def bearer_token(secret: str) -> str:
    return _proof(secret, b"token").hex()


def _proof(secret: str, *parts: bytes) -> bytes:
    return hmac.digest(secret.encode(), b"".join(parts), "sha256")


async def _receive(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(sock, size - len(data))):
            raise ConnectionError("it closed the connection")
        data += more
    return data


@dataclass(frozen=True, slots=True)
class LeaderRoute:
    """All that a follower needs to reach one epoch's leader."""

    address: Address
    folder: Path | None
    secret: str = field(repr=False)

    async def open(self, hello: Hello) -> socket.socket:
        """A connection that has passed the handshake. Raises OSError."""
        sock = await connect(self.address, self.folder)
        try:
            await _introduce(sock, self.secret, hello)
        except BaseException:
            sock.close()
            raise
        return sock


async def _introduce(sock: socket.socket, secret: str, hello: Hello) -> None:
    """The follower's half. Raises OSError."""
    loop, ours = asyncio.get_running_loop(), secrets.token_bytes(_NONCE_BYTES)
    await loop.sock_sendall(sock, ours)
    reply = await _receive(sock, _NONCE_BYTES + _PROOF_BYTES)
    nonces, said = ours + reply[:_NONCE_BYTES], _HELLO.pack(*hello)
    if not hmac.compare_digest(reply[_NONCE_BYTES:], _proof(secret, b"leader", nonces)):
        raise ConnectionError("what answers there is not this store's leader")
    await loop.sock_sendall(sock, said + _proof(secret, b"follower", nonces, said))
    try:
        answer = await _receive(sock, 1)
    except asyncio.CancelledError:
        say_goodbye(sock)
        raise
    if answer != WELCOME:
        raise GivingWay("it is stepping down")


def say_goodbye(sock: socket.socket) -> None:
    """Before a follower closes its line. The leader takes one that closes without a word to have died."""
    with suppress(OSError):
        sock.send(b".")


async def challenge(sock: socket.socket, secret: str) -> Hello:
    """The leader's half, which it ends by sending WELCOME or GIVING_WAY. Raises OSError."""
    ours = secrets.token_bytes(_NONCE_BYTES)
    nonces = await _receive(sock, _NONCE_BYTES) + ours
    await asyncio.get_running_loop().sock_sendall(sock, ours + _proof(secret, b"leader", nonces))
    reply = await _receive(sock, _HELLO.size + _PROOF_BYTES)
    said = reply[: _HELLO.size]
    if not hmac.compare_digest(reply[_HELLO.size :], _proof(secret, b"follower", nonces, said)):
        raise ConnectionError("the caller does not know the secret")
    return Hello(*_HELLO.unpack(said))
