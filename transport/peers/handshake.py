"""What starts every connection: the leader and then the follower prove that they know the epoch's secret.

The secret itself is never sent, and a follower says nothing but a random number to whoever cannot prove it.
"""

import asyncio
import hmac
import secrets
import socket
import struct
from enum import IntEnum
from math import inf
from typing import Final, NamedTuple

_NONCE_BYTES: Final = 16
_PROOF_BYTES: Final = 32
_HELLO: Final = struct.Struct("!Bd")
WELCOME: Final = b"+"
GIVING_WAY: Final = b"-"


class Purpose(IntEnum):
    CALLS = 1
    """The connection goes on as HTTP."""
    FOLLOW = 2
    """It stays open and silent, so that each end learns at once when the other has gone."""
    FOLLOW_PASSIVELY = 3


class Hello(NamedTuple):
    purpose: int
    retention: float = inf


class GivingWay(ConnectionError):
    """A passive leader is stepping down for the caller."""


def bearer_token(secret: str) -> str:
    return _proof(secret, b"token").hex()


def _proof(secret: str, *parts: bytes) -> bytes:
    return hmac.digest(secret.encode(), b"".join(parts), "sha256")


async def _receive(line: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(line, size - len(data))):
            raise ConnectionError("it closed the connection")
        data += more
    return data


async def introduce(line: socket.socket, secret: str, hello: Hello) -> None:
    """The follower's half. Raises OSError."""
    loop, ours = asyncio.get_running_loop(), secrets.token_bytes(_NONCE_BYTES)
    await loop.sock_sendall(line, ours)
    reply = await _receive(line, _NONCE_BYTES + _PROOF_BYTES)
    nonces, said = ours + reply[:_NONCE_BYTES], _HELLO.pack(*hello)
    if not hmac.compare_digest(reply[_NONCE_BYTES:], _proof(secret, b"leader", nonces)):
        raise ConnectionError("what answers there is not this store's leader")
    await loop.sock_sendall(line, said + _proof(secret, b"follower", nonces, said))
    if await _receive(line, 1) != WELCOME:
        raise GivingWay("it is stepping down")


async def challenge(line: socket.socket, secret: str) -> Hello:
    """The leader's half, which it ends by sending WELCOME or GIVING_WAY. Raises OSError."""
    ours = secrets.token_bytes(_NONCE_BYTES)
    nonces = await _receive(line, _NONCE_BYTES) + ours
    await asyncio.get_running_loop().sock_sendall(line, ours + _proof(secret, b"leader", nonces))
    reply = await _receive(line, _HELLO.size + _PROOF_BYTES)
    said = reply[: _HELLO.size]
    if not hmac.compare_digest(reply[_HELLO.size :], _proof(secret, b"follower", nonces, said)):
        raise ConnectionError("the caller does not know the secret")
    return Hello(*_HELLO.unpack(said))
