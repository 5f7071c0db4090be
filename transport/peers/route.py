"""A follower's way to one epoch's leader."""

import socket
from dataclasses import dataclass, field
from pathlib import Path

from .address import Address, connect
from .handshake import Hello, introduce


@dataclass(frozen=True, slots=True)
class LeaderRoute:
    address: Address
    folder: Path | None
    secret: str = field(repr=False)

    async def open(self, hello: Hello) -> socket.socket:
        """A connection on which both ends have proved themselves. Raises OSError."""
        line = await connect(self.address, self.folder)
        try:
            await introduce(line, self.secret, hello)
        except BaseException:
            line.close()
            raise
        return line
