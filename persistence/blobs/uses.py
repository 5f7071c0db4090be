"""Which rows refer to which blobs.

This is worked out from the text of each row as it is put in its table. So a reference counts wherever it is
copied to, and no code that stores a value has to say so.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Final

import orjson

from ...workflow.blobs.names import LINK, names_in
from ..schema import TABLES, Table
from ..store import Put

_LINK: Final = LINK.encode()

OWNERS: Final = tuple(
    table for table in TABLES.values() if table.key_type == "text" and "blob" not in table.name
)
"""The tables whose rows can hold a reference."""


def names_in_row(row: Iterable[Any]) -> list[str]:
    return names_in(orjson.dumps(tuple(row)).decode())


def with_uses(puts: tuple[Put, ...]) -> tuple[Put, ...]:
    """The uses come last, so that they win over a sweep's finding that a row had dropped its reference."""
    uses = {use[0]: use for table, text in puts if _LINK in text for use in _uses(table, text)}
    return (*puts, (TABLES["blob_uses"], orjson.dumps(list(uses.values())))) if uses else puts


def _uses(table: Table, text: bytes) -> Iterator[tuple[str, str, str]]:
    """In the order of `BlobUseRow`."""
    for row in orjson.loads(text) if table in OWNERS else ():
        for name in names_in_row(row):
            yield f"{table.name}:{row[0]}:{name}", row[0], name
