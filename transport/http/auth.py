"""Who a bearer token stands for, and what that caller may do."""

import re
from base64 import urlsafe_b64encode
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import sha256
from hmac import compare_digest
from typing import Any, Final, Literal, TypeAlias

from ...actors.contract.service import DEFAULT_TENANT
from ...workflow.errors import InvalidInput
from ...workflow.options import check_name
from .replies import forbidden, unauthorized

Audience: TypeAlias = Literal["tenant", "worker", "anyone"]

_JWT_LEEWAY: Final = 60
_JWT_SECRET_BYTES: Final = 32
"""RFC 7518's minimum for HS256. Anyone who holds a token can try to guess the secret offline."""
_BAD_SUBJECT: Final = "the token's sub must be a tenant's name, as a string"
_SENDABLE: Final = re.compile(r"[!-~]+")


@dataclass(frozen=True, slots=True)
class ApiKey:
    token: str = field(repr=False)
    tenant: str = DEFAULT_TENANT
    read_only: bool = False


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str | None
    """None for a worker, who works for every tenant, and on a route that needs no token."""
    read_only: bool = False


NOBODY: Final = Caller(None, read_only=True)
_WORKER: Final = Caller(None)
_DEVELOPER: Final = Caller(DEFAULT_TENANT)


def parse_api_keys(text: str) -> list[ApiKey]:
    """Reads `token[:tenant[:ro|rw]]`, separated by commas or lines. No error shows a token."""
    keys = []
    entries = [entry for entry in re.split(r"[,\n]", text) if entry.strip()]
    for number, entry in enumerate(entries, 1):
        match [part.strip() for part in entry.split(":")]:
            case [token]:
                keys.append(ApiKey(token))
            case [_, access] if access.lower() in ("ro", "rw"):
                raise InvalidInput(
                    f"API key {number} has no tenant before :{access}; write token:{DEFAULT_TENANT}:{access}"
                )
            case [token, tenant]:
                keys.append(ApiKey(token, tenant))
            case [token, tenant, access] if access.lower() in ("ro", "rw"):
                keys.append(ApiKey(token, tenant, access.lower() == "ro"))
            case _:
                raise InvalidInput(f"API key {number} must be token:tenant, optionally ending :ro or :rw")
    return keys


class Credentials:
    """The tokens that a server accepts.

    With `dev`, any token is the default tenant's unless keys or a JWT secret are given, and any tenant may
    act as a worker unless a worker token is given. Only this machine may then call.
    """

    def __init__(
        self,
        api_keys: str | Iterable[ApiKey] = (),
        *,
        worker_token: str | None = None,
        jwt_secret: str | None = None,
        dev: bool = False,
    ) -> None:
        keys = parse_api_keys(api_keys) if isinstance(api_keys, str) else list(api_keys)
        if not all(isinstance(key, ApiKey) for key in keys):
            raise InvalidInput(
                'api_keys must be text, such as "token:tenant,other:tenant", or a list of ApiKey'
            )
        if jwt_secret is not None and len(jwt_secret.strip().encode(errors="replace")) < _JWT_SECRET_BYTES:
            raise InvalidInput(
                f"the JWT secret must have at least {_JWT_SECRET_BYTES} bytes, or a token's holder could "
                "guess it: `openssl rand -hex 32` makes one"
            )
        self.dev = dev
        self.has_tenants = bool(keys) or jwt_secret is not None
        self.has_several_tenants = len({key.tenant for key in keys}) > 1 or jwt_secret is not None
        self.has_worker = worker_token is not None
        self._jwt_secret = jwt_secret
        self._callers: dict[bytes, Caller] = {}
        for number, key in enumerate(keys, 1):
            tenant = check_name(key.tenant, f"the tenant of API key {number}")
            self._add(key.token, Caller(tenant, key.read_only), f"API key {number}")
        if worker_token is not None:
            self._add(worker_token.strip(), _WORKER, "the worker token")

    def _add(self, token: str, caller: Caller, what: str) -> None:
        if not _SENDABLE.fullmatch(token):
            raise InvalidInput(f"{what} must be printable ASCII without spaces, and not empty")
        if self._callers.setdefault(_digest(token), caller) != caller:
            raise InvalidInput(f"{what} repeats a token that already stands for someone else")

    def admit(self, authorization: str | None, audience: Audience, writes: bool) -> Caller:
        """Returns the caller, or raises an HttpError with status 401 or 403."""
        if audience == "anyone":
            return NOBODY
        scheme, _, token = (authorization or "").partition(" ")
        if scheme != "Bearer" or not (token := token.strip()):
            raise unauthorized("the request needs the header Authorization: Bearer TOKEN")
        caller = self._identify(token)
        if audience == "worker" and caller.tenant is not None and (self.has_worker or not self.dev):
            raise forbidden("this route needs the worker token")
        return check_access(caller, audience, writes)

    def _identify(self, token: str) -> Caller:
        # Every digest is compared, so the time taken reveals nothing about a token.
        digest, found = _digest(token), None
        for known, caller in self._callers.items():
            if compare_digest(known, digest):
                found = caller
        if found is not None:
            return found
        if self._jwt_secret is not None and token.isascii() and token.count(".") == 2:
            return _from_jwt(token, self._jwt_secret)
        if self.dev and not self.has_tenants:
            return _DEVELOPER
        raise unauthorized("the server does not know this token")


def check_access(caller: Caller, audience: Audience, writes: bool) -> Caller:
    if audience == "tenant" and caller.tenant is None:
        raise forbidden("this route needs a tenant's token, not the worker token")
    if caller.read_only and (writes or audience == "worker"):
        raise forbidden("the token is read-only")
    return caller


def _digest(token: str) -> bytes:
    return sha256(token.encode(errors="surrogatepass")).digest()


def _from_jwt(token: str, secret: str) -> Caller:
    import jwt  # Slow to load, and most servers have no secret.

    # `iat` and `jti` grant nothing, so a skewed clock or an unusual id is no reason to refuse a token.
    options: Any = {"require": ["exp", "sub"], "verify_iat": False, "verify_jti": False}
    # These go in a header, so none quotes the token.
    causes: dict[type[Exception], str] = {
        jwt.ExpiredSignatureError: "the token has expired",
        jwt.ImmatureSignatureError: "the token is not valid yet: its nbf is ahead of the server's clock",
        jwt.InvalidSignatureError: "the token was not signed with this server's JWT secret",
        jwt.InvalidAlgorithmError: "the token must be signed with HS256",
        jwt.InvalidAudienceError: "the token has an aud, so it was made for some other service",
        jwt.exceptions.InvalidSubjectError: _BAD_SUBJECT,
        InvalidInput: _BAD_SUBJECT,
    }
    try:
        # PyJWT 3 takes no bare secret, and a JWK is the form that every supported version does take.
        key = jwt.PyJWK({"kty": "oct", "k": urlsafe_b64encode(secret.encode()).decode()}, "HS256")
        claims = jwt.decode(token, key, ["HS256"], options, leeway=_JWT_LEEWAY)
        tenant = check_name(claims["sub"], "sub")
    except jwt.MissingRequiredClaimError as error:
        raise unauthorized(f"the token has no {error.claim}") from None
    except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
        malformed = "the token is not a well-formed JWT, with numbers for its exp and any nbf"
        raise unauthorized(causes.get(type(error), malformed)) from None
    scope = claims.get("scope", "write")
    words = scope.split() if isinstance(scope, str) else scope
    return Caller(tenant, read_only=not (isinstance(words, list) and "write" in words))
