"""Calls in both directions between the server and its child: lines of JSON, with bytes in raw chunks."""

import asyncio
import itertools
from collections import defaultdict
from contextlib import suppress
from typing import Any, Final

import orjson

from ....actors.telemetry.logs import logger
from ....actors.worker.execution import keep
from ....transport.rpc.answers import CallError, received_error, sent_error
from ....workflow.blobs.names import BlobError
from ....workflow.errors import CallboardError, OutcomeUnknown

_CHUNK_BYTES: Final = 1 << 18


class Channel:
    """The other end calls the methods of `callee`: plain ones with `tell`, and async ones with `ask`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, callee: object) -> None:
        self._reader = reader
        self._writer = writer
        self._callee = callee
        self._loop = asyncio.get_running_loop()
        self._unsent: list[bytes | memoryview] = []
        self._numbers = itertools.count()
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._chunks: defaultdict[int, list[bytes]] = defaultdict(list)
        self._answering: set[asyncio.Task[None]] = set()

    def tell(self, method: str, *arguments: Any) -> None:
        self._send("tell", method, arguments)

    async def ask(self, method: str, *arguments: Any, data: bytes | None = None) -> Any:
        """`data` arrives as the last argument. The answer may be bytes too."""
        number = next(self._numbers)
        answer = self._questions[number] = self._loop.create_future()
        try:
            self._send("ask", number, method, arguments, await self._send_bytes(data))
            value, chunks = await answer
        finally:
            del self._questions[number]
        return value if chunks is None else await _joined(chunks)

    async def run(self) -> None:
        """Until the other end closes."""
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    match orjson.loads(await self._reader.readuntil()):
                        case ["chunk", key, size]:
                            self._chunks[key].append(await self._reader.readexactly(size))
                        case ["tell", method, arguments]:
                            getattr(self._callee, method)(*arguments)
                        case ["ask", number, method, arguments, key]:
                            keep(self._answering, self._answer(number, method, arguments, self._take(key)))
                        case ["answer", number, value, key, error]:
                            self._answered(number, value, self._take(key), error)
        finally:
            for task in self._answering:
                task.cancel()
            for answer in self._questions.values():
                if not answer.done():
                    answer.set_exception(OutcomeUnknown("the other process went before it answered"))

    async def flushed(self) -> None:
        self._flush()
        with suppress(ConnectionError):
            await self._writer.drain()

    def _take(self, key: int | None) -> list[bytes] | None:
        return None if key is None else self._chunks.pop(key, [])

    def _answered(self, number: int, value: Any, chunks: list[bytes] | None, error: Any) -> None:
        answer = self._questions.get(number)
        if answer is None or answer.done():
            return
        if error is None:
            answer.set_result((value, chunks))
        elif error["kind"] == BlobError.__name__:
            answer.set_exception(BlobError(error["message"]))
        else:
            answer.set_exception(received_error(CallError(**error)))

    async def _answer(
        self, number: int, method: str, arguments: list[Any], chunks: list[bytes] | None
    ) -> None:
        try:
            if chunks is not None:
                arguments.append(await _joined(chunks))
            value = await getattr(self._callee, method)(*arguments)
            if isinstance(value, bytes):
                self._send("answer", number, None, await self._send_bytes(value), None)
            else:
                self._send("answer", number, value, None, None)
        except BlobError as error:
            self._send("answer", number, None, None, CallError(BlobError.__name__, str(error)))
        except Exception as fault:
            if not isinstance(fault, CallboardError):
                logger.error("A call between the server and its child failed", exc_info=fault)
            told = fault if isinstance(fault, CallboardError) else CallboardError("internal server error")
            self._send("answer", number, None, None, sent_error(told))

    async def _send_bytes(self, data: bytes | None) -> int | None:
        """In chunks, so that other messages and the rest of the loop go on meanwhile."""
        if data is None:
            return None
        key, view = next(self._numbers), memoryview(data)
        for start in range(0, len(view), _CHUNK_BYTES):
            chunk = view[start : start + _CHUNK_BYTES]
            self._send("chunk", key, len(chunk))
            self._unsent.append(chunk)
            await self.flushed()
            await asyncio.sleep(0)
        return key

    def _send(self, *message: Any) -> None:
        line = orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE)
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(line)

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and not self._writer.is_closing():
            self._writer.write(b"".join(unsent))


async def _joined(chunks: list[bytes]) -> bytes:
    """A long join releases the GIL."""
    return await asyncio.to_thread(b"".join, chunks) if len(chunks) > 1 else b"".join(chunks)
