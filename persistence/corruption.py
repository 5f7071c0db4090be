"""Stored data that cannot be right. It is refused, because any repair would be a guess that drops work."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..workflow.errors import IllegalTransition, StoreError


def damaged(what: str) -> StoreError:
    return StoreError(f"the store is damaged: {what}; restore it from a backup")


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Reports an error in decoding stored data as damage to the store."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, AssertionError, IllegalTransition) as error:
        raise damaged(f"{what} cannot be read ({type(error).__name__}: {error})") from error
