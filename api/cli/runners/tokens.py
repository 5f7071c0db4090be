"""The tokens that a server makes for itself when it is given none."""

import os
import secrets
import tempfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import click
from pydantic import BaseModel, ValidationError

from ...persistence.open import is_file
from ..exits import Exit, Failure


class OwnTokens(BaseModel):
    api_key: str
    worker_token: str


def tokens_path(store: str) -> Path:
    """In the user's config folder, since a file beside the store might be copied or committed with it."""
    identity = os.path.realpath(store) if is_file(store) else store.strip()
    return Path(
        click.get_app_dir("callboard"), "tokens", f"{sha256(os.fsencode(identity)).hexdigest()[:24]}.json"
    )


def own_tokens(path: Path) -> OwnTokens:
    """Reads the tokens, or makes them the first time, so that they stay valid across restarts."""
    try:
        if not path.exists():
            _create(path)
        if path.stat().st_mode & 0o077:
            path.chmod(0o600)
        return OwnTokens.model_validate_json(path.read_bytes())
    except OSError as error:
        advice = "give --api-keys and --worker-token"
        raise Failure(f"cannot keep tokens in {path}: {error.strerror}; {advice}", Exit.UNAVAILABLE) from None
    except ValidationError:
        raise Failure(f"{path} does not hold a server's tokens; delete it to have new ones made") from None


def _create(path: Path) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    # The prefix tells them apart, and keeps one from starting with a dash on a command line.
    tokens = OwnTokens(
        api_key=f"cbk_{secrets.token_urlsafe(32)}", worker_token=f"cbw_{secrets.token_urlsafe(32)}"
    )
    # Linking publishes the file complete and private. If two servers start together, the first one wins.
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
        draft.write(tokens.model_dump_json(indent=2))
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, path)
