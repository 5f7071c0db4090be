"""Reads a PostgreSQL URL, and keeps its password out of every message."""

import math
import os
import re
from dataclasses import dataclass, field
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlencode, urlsplit

from ...workflow.errors import StoreError
from .tls import settle_security

_FORM = "postgresql://user:password@host:port/database"
_LEASE_SECONDS = 4.0
_CONNECT_SECONDS = 5.0

# The driver would send these to the server as settings, and the server or a pooler would refuse them.
_IGNORED = re.compile(
    # Every call has a time limit, which notices a dead connection sooner than TCP would.
    r"keepalives\w*|tcp_user_timeout|socket_timeout"
    # These tune other drivers, or their pools.
    r"|connection_limit|pool_timeout|(prepared_)?statement_cache_size|prepareThreshold|supa"
    r"|load_balance_hosts|gssdelegation|sslcompression|sslsni"
    # The store makes its own choice of these.
    r"|(fallback_)?application_name|client_encoding|search_path|synchronous_commit|jit"
    r"|default_transaction_isolation|(statement|lock|transaction|idle_\w*session)_timeout"
)

# An @ anywhere else after the host most likely ends a password that has a / or a ? in it.
_MAY_HOLD_AN_AT = re.compile(r"(?<=[?&])(user|password|dbname|host|options|passfile|ssl\w+|\w+_name)=[^&]*")


@dataclass(frozen=True, slots=True)
class Server:
    name: str
    dsn: str = field(repr=False)
    """A URL for the driver, with this host alone."""


@dataclass(frozen=True, slots=True)
class Location:
    hosts: tuple[Server, ...]
    schema: str
    lease: float
    name: str
    """Safe to show."""
    passwords: tuple[str, ...] = field(repr=False)
    has_password: bool
    connect_timeout: float
    """For each host."""
    pooled: bool
    """The URL says that there is a pooler. Most are noticed without that."""
    system_roots: bool
    why_verified: str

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
    if parts is None or parts.fragment or _has_a_stray_at(parts):
        raise _malformed("is malformed: percent-encode any of @ / ? # [ ] in a name or password")
    hosts = parts.netloc.rpartition("@")[2]
    for host in hosts.split(","):
        port = host.rpartition("]")[2].partition(":")[2]
        if port and not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
            raise _malformed("has a port that is not a number from 1 to 65535")

    schema = parameters.pop("schema", "callboard")
    if not re.fullmatch(r"(?!pg_)[A-Za-z0-9_-]{1,63}", schema):
        raise StoreError("?schema= takes up to 63 letters, digits, _ and -, and may not start with pg_")
    lease = _seconds(parameters, "lease", _LEASE_SECONDS)
    if parameters.get("connect_timeout") == "0":  # In libpq, no limit.
        parameters["connect_timeout"] = "3600"
    connect_timeout = _seconds(parameters, "connect_timeout", _CONNECT_SECONDS)
    pooled = parameters.pop("pgbouncer", "false").lower() in ("true", "1")
    # The host that takes writes is looked for in any case.
    if parameters.get("target_session_attrs") in ("any", "primary", "read-write", "prefer-standby"):
        del parameters["target_session_attrs"]
    parameters = {name: value for name, value in parameters.items() if not _IGNORED.fullmatch(name)}
    places = _places(hosts, parameters)
    over_tcp = all(unquote(name)[:1] not in ("", "/") for name, _, _ in places)
    system_roots, why_verified = settle_security(parameters, over_tcp=over_tcp)

    def dsn(host: str, its_own: dict[str, str]) -> str:
        query = urlencode(parameters | its_own, quote_via=quote)
        return (
            f"postgresql://{parts.netloc.removesuffix(hosts)}{host}{parts.path}{'?' if query else ''}{query}"
        )

    written = parts.password or ""
    passwords = {written, unquote(written), parameters.get("password"), parameters.get("sslpassword")}
    return Location(
        hosts=tuple(Server(name, dsn(host, its_own)) for name, host, its_own in places),
        schema=schema,
        lease=lease,
        name=f"PostgreSQL at {hosts or 'the default host'}{parts.path} (schema {schema})",
        passwords=tuple(sorted(filter(None, passwords), key=len, reverse=True)),
        has_password=bool(written or parameters.get("password")),
        connect_timeout=connect_timeout,
        pooled=pooled,
        system_roots=system_roots,
        why_verified=why_verified,
    )


def _has_a_stray_at(parts: SplitResult) -> bool:
    return parts.netloc.count("@") > 1 or "@" in parts.path + _MAY_HOLD_AN_AT.sub("", f"?{parts.query}")


def _places(hosts: str, parameters: dict[str, str]) -> list[tuple[str, str, dict[str, str]]]:
    """For each host: its name, what stands for it before the path, and the parameters that are its own."""
    listed = hosts or parameters.get("host", "" if "service" in parameters else os.environ.get("PGHOST", ""))
    names = listed.split(",")
    ports = parameters.get("port", os.environ.get("PGPORT", "")).split(",")
    if len(ports) not in (1, len(names)):
        raise _malformed("must have one port, or one for each host")
    places = []
    for index, name in enumerate(names):
        its_own = {"port": ports[index]} if len(ports) > 1 and ":" not in name.rpartition("]")[2] else {}
        places.append((name, name, its_own) if hosts or not name else (name, "", its_own | {"host": name}))
    return places


def _seconds(parameters: dict[str, str], name: str, default: float) -> float:
    try:
        seconds = float(parameters.pop(name, default))
    except ValueError:
        seconds = math.nan
    if not 0.1 <= seconds <= 3600:
        raise StoreError(f"?{name}= takes a number of seconds from 0.1 to 3600")
    return seconds
