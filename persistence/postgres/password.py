"""Asks for the password of a new connection, since a token may have expired since the last one."""

import asyncio
import inspect
import os
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from ..store import Password

COMMAND_VARIABLE = "CALLBOARD_DB_PASSWORD_COMMAND"
_ANSWER_SECONDS = 20.0


class NoPassword(Exception):
    pass


class Passwords:
    def __init__(self, source: Password | None, *, in_url: bool) -> None:
        if source is None and not in_url and (command := os.environ.get(COMMAND_VARIABLE)):
            source = partial(_printed_by, command)
        self._source = source
        self._asking: asyncio.Task[str | NoPassword] | None = None

    @asynccontextmanager
    async def for_one_log_in(self) -> AsyncIterator[str | None]:
        """None leaves it to the driver, which looks in the URL, PGPASSWORD and the password file."""
        if not callable(self._source):
            yield self._source
            return
        # If the caller times out, the next one reuses the pending request. Otherwise a source that is slower
        # than a lease renewal's timeout would never get to answer.
        asking = self._asking = self._asking or asyncio.create_task(self._ask(), name="callboard password")
        answer = await asyncio.shield(asking)
        try:
            if isinstance(answer, NoPassword):
                raise answer
            yield answer
        except Exception:
            self._asking = None
            raise
        self._asking = None

    async def _ask(self) -> str | NoPassword:
        assert callable(self._source)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                answer = await asyncio.to_thread(self._source)
                password = await answer if inspect.isawaitable(answer) else answer
        except NoPassword as error:
            return error
        except TimeoutError:
            return NoPassword("the password did not come in time")
        except Exception as error:
            return NoPassword(f"the password function raised {type(error).__name__}: {error}")
        if not isinstance(password, str):
            return NoPassword(f"the password function must return a str, not {type(password).__name__}")
        return password

    def close(self) -> None:
        if self._asking is not None:
            self._asking.cancel()


def _printed_by(command: str) -> str:
    """No error quotes the command or what it printed, since either may hold a secret."""
    try:
        done = subprocess.run(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, timeout=_ANSWER_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise NoPassword(f"{COMMAND_VARIABLE} did not finish in time") from None
    if done.returncode:
        raise NoPassword(f"{COMMAND_VARIABLE} exited with status {done.returncode}")
    if not (password := done.stdout.decode(errors="replace").rstrip("\r\n")):
        raise NoPassword(f"{COMMAND_VARIABLE} printed nothing")
    return password
