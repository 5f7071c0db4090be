"""How an engine's processes reach one another."""

import os
from dataclasses import KW_ONLY, dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

from ..workflow.errors import InvalidInput
from ..workflow.messages import show
from ..workflow.options import Duration, seconds


@dataclass(frozen=True, slots=True)
class Peers:
    """The addresses and TLS apply on PostgreSQL. The processes of a SQLite file meet beside that file."""

    _: KW_ONLY
    listen: str | None = None
    """`host`, `host:port` or `:port`, on which this process listens while it leads.
    By default, any free port at the address by which it reaches the database."""
    advertise: str | None = None
    """The same forms: what the others connect to, if that differs."""
    tls_cert: str | os.PathLike[str] | None = None
    """A PEM file, to use in place of the certificate that a leader makes for itself beyond loopback."""
    tls_key: str | os.PathLike[str] | None = None
    lease: Duration | None = None
    """For how long a process that is cut off keeps its jobs: by default 4 s, and on SQLite 30 s."""
    patience: Duration = 30
    """For how long opening, and each call, waits for a leader that can be reached."""

    def __post_init__(self) -> None:
        host_and_port(self.listen, "listen")
        if is_wildcard(host_and_port(self.advertise, "advertise")[0]):
            raise InvalidInput(f"the peers' advertise address must name one machine, not {self.advertise}")
        if self.tls_key is not None and self.tls_cert is None:
            raise InvalidInput("the peers' TLS key needs its certificate")
        if self.lease is not None:
            seconds(self.lease, "the peers' lease", positive=True, most=3600)
        seconds(self.patience, "the peers' patience", positive=True, most=1800)


def host_and_port(address: str | None, what: str) -> tuple[str, int]:
    """A missing host is blank, and a missing port is 0."""
    if address is None:
        return "", 0
    try:
        text = address.strip()
        parts = urlsplit(f"//[{text}]" if text.count(":") > 1 and "[" not in text else f"//{text}")
        host, port = parts.hostname or "", parts.port or 0
        host.encode("idna")
        if not (parts.path or parts.query or parts.fragment or "@" in text or " " in text):
            return host, port
    except (ValueError, AttributeError):
        pass
    raise InvalidInput(f"the peers' {what} address must be host, host:port or :port, not {show(address)}")


def is_wildcard(host: str) -> bool:
    try:
        return ip_address(host).is_unspecified
    except ValueError:
        return False
