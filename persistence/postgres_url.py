"""Reads a PostgreSQL URL, and keeps its password out of every message."""

import math
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from ..workflow.errors import StoreError

_FORM = "postgresql://user:password@host:port/database"
_LEASE_SECONDS = 4.0


@dataclass(frozen=True, slots=True)
class Location:
    dsn: str = field(repr=False)
    """The URL without our own parameters."""
    schema: str
    lease: float
    name: str
    """Safe to show."""
    passwords: tuple[str, ...] = field(repr=False)

    def safe(self, text: str) -> str:
        """Someone else's message, on one line and with no password."""
        for password in self.passwords:
            text = text.replace(password, "***")
        return " ".join(text.split())


def _malformed(problem: str) -> StoreError:
    return StoreError(f"the PostgreSQL URL {problem} (the form is {_FORM})")


def parse(url: str) -> Location:
    """No error quotes the URL: when it is malformed, any part of it may be a piece of the password."""
    try:
        url.encode()  # Bytes of an argument or variable that were not UTF-8 arrive as surrogates.
        parts = urlsplit(url)
        parameters = dict(parse_qsl(parts.query, strict_parsing=True))
    except ValueError:
        parts = None
    if parts is None or parts.fragment or url.count("@") != min(1, parts.netloc.count("@")):
        raise _malformed("is malformed: percent-encode any of @ / ? # [ ] in a name or password")
    hosts = parts.netloc.rpartition("@")[2]
    for host in hosts.split(","):
        port = host.rpartition("]")[2].partition(":")[2]
        if port and not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
            raise _malformed("has a port that is not a number from 1 to 65535")

    schema = parameters.pop("schema", "callboard")
    if not re.fullmatch(r"(?!pg_)[A-Za-z0-9_-]{1,63}", schema):
        raise StoreError("?schema= takes up to 63 letters, digits, _ and -, and may not start with pg_")
    lease = _lease(parameters.pop("lease", str(_LEASE_SECONDS)))
    parameters.pop("connect_timeout", None)  # libpq's, which the server would refuse as a setting.

    query = urlencode(parameters, quote_via=quote)
    written = parts.password or ""
    passwords = {written, unquote(written), parameters.get("password"), parameters.get("sslpassword")}
    return Location(
        dsn=f"postgresql://{parts.netloc}{parts.path}{'?' if query else ''}{query}",
        schema=schema,
        lease=lease,
        name=f"PostgreSQL at {hosts or 'the default host'}{parts.path} (schema {schema})",
        passwords=tuple(sorted(filter(None, passwords), key=len, reverse=True)),
    )


def _lease(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0.1 <= seconds <= 3600:
        raise StoreError("?lease= takes a number of seconds from 0.1 to 3600")
    return seconds
