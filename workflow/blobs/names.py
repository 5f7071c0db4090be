"""How a blob, the stored bytes of a large value, is named, and how its name is found in stored text.

A name is 64 hex digits: 16 of the tenant's hash, then 48 of the content's. So it says by itself whose the
blob is and what it must hold.
"""

import re
from functools import lru_cache
from hashlib import sha256
from typing import Final

from ..errors import StoreError

LINK: Final = "callboard-blob:"
"""Comes before a name in a reference. JSON escapes none of it, however many times the text is nested."""

_TENANT_DIGITS: Final = 16
_CONTENT_DIGITS: Final = 48
_NAME: Final = re.compile("[0-9a-f]{64}")
_LINKED: Final = re.compile(f"{LINK}({_NAME.pattern})")


class BlobError(StoreError):
    """A large value is missing or damaged. Asking again will not help."""


def missing(name: str, cause: str = "this tenant has no such value") -> BlobError:
    return BlobError(f"the large value {name} is missing: {cause}")


def damaged(name: str, cause: str) -> BlobError:
    return BlobError(f"the large value {name} is damaged: {cause}")


@lru_cache(4096)
def _tenant_part(tenant: str) -> str:
    return sha256(tenant.encode()).hexdigest()[:_TENANT_DIGITS]


def name_for(tenant: str, digest: str) -> str:
    """`digest` is the content's SHA-256, in hex."""
    return _tenant_part(tenant) + digest[:_CONTENT_DIGITS]


def blob_name(tenant: str, data: bytes) -> str:
    return name_for(tenant, sha256(data).hexdigest())


def split_name(name: str) -> tuple[str, str]:
    """The tenant's part, and the start of the content's digest."""
    return name[:_TENANT_DIGITS], name[_TENANT_DIGITS:]


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def belongs_to(tenant: str, name: str) -> bool:
    return is_name(name) and name.startswith(_tenant_part(tenant))


def link(name: str) -> str:
    """A blob is kept for as long as some stored row holds this text."""
    return LINK + name


def names_in(text: str) -> list[str]:
    return _LINKED.findall(text)
