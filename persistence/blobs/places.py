"""The places of one store's blobs, by the names that its rows give them."""

import re
from hashlib import sha256
from importlib.util import find_spec
from typing import Final, NamedTuple

from ...workflow.blobs.names import split_name
from ...workflow.errors import InvalidInput, StoreError
from ..schema import SettingRow
from .folder import Folder
from .place import SMALL_BYTES, Home, Place

TABLE: Final = "table"
FOLDER: Final = "folder"

SETTING_ID: Final = "blobs"
"""Of the setting that records where new blobs go."""

_FILES_PER_FOLDER: Final = 16_384
_URL: Final = re.compile(r"s3://[a-z0-9][a-z0-9._-]*(/[\w=-][\w.=-]*)*", re.ASCII)


def check_url(url: object) -> str:
    """No error shows the URL, in case someone has put a key in it."""
    if not isinstance(url, str) or not _URL.fullmatch(url := url.rstrip("/")):
        raise InvalidInput(
            "blobs must look like s3://bucket or s3://bucket/prefix, with only letters, digits and . _ = - in"
            " the prefix. The endpoint and the keys go in the AWS_* environment variables"
        )
    _require_extra()
    return url


def _require_extra() -> None:
    if find_spec("obstore") is None:
        raise StoreError("large values in an object store need Callboard's s3 extra: pip install obstore")


def new_key(name: str, epoch: int, number: int) -> str:
    """Each write has a key of its own, so a deletion that arrives late cannot hit a later write."""
    tenant, digest = split_name(name)
    return f"{tenant}/{epoch}-{number // _FILES_PER_FOLDER}/{digest}.{number}"


class Whereabouts(NamedTuple):
    """The store's record of where its blobs go."""

    url: str | None
    place: str
    all_there: bool

    def row(self, at: float) -> SettingRow:
        return SettingRow(SETTING_ID, (at, SETTING_ID, (), tuple(self)))


class Places:
    def __init__(self, home: Home, url: str | None = None) -> None:
        self.url = url
        self._folder = None if home.file is None else Folder(home.file)
        self._open: dict[str, Place] = {TABLE: home.table}
        self.current = TABLE
        """Where new blobs go, apart from the small ones that `for_size` keeps out of a folder."""
        if self._folder is not None:
            self._open[FOLDER], self.current = self._folder, FOLDER
        if url is not None:
            # So a copy never writes or deletes among the original's objects, even with the same URL.
            self.current = f"{url}/{sha256(home.identity.encode(errors='replace')).hexdigest()[:16]}"

    def __getitem__(self, name: str) -> Place:
        if name not in self._open:
            if not name.startswith("s3://"):
                raise StoreError(f"this store cannot have large values in a place called {name!r}")
            _require_extra()
            from .bucket import Bucket

            self._open[name] = Bucket(name)
        return self._open[name]

    def for_size(self, size: int) -> str:
        return TABLE if self.current == FOLDER and size <= SMALL_BYTES else self.current

    def owns(self, name: str) -> bool:
        """Any other place may belong to the store that this one was copied from."""
        return name in (TABLE, FOLDER, self.current)

    def close(self) -> None:
        if self._folder is not None:
            self._folder.close()
