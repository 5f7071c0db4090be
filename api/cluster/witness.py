"""A small process that tells the server whether a remote worker's process is alive.

A thread cannot, since a handler may hold the GIL. Nor can an open connection: it ends with the server's
process, and behind a proxy it outlasts a machine that has vanished.
"""

import json
import os
import ssl
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ..actors.telemetry.logs import logger
from ..transport.rpc.endpoint import Endpoint, Verify

_PROGRAM = Path(__file__).with_name("witness_main.py")
MADE_FROM: WeakKeyDictionary[ssl.SSLContext, tuple[str | None, str | None]] = WeakKeyDictionary()
"""The contexts that a witness can make again, with their files: authorities, and the client's certificate."""


def tls_settings(verify: Verify) -> dict[str, Any] | None:
    """None for a context that cannot be passed to another process."""
    if isinstance(verify, ssl.SSLContext):
        if (files := MADE_FROM.get(verify)) is None:
            return None
    else:
        files = None if isinstance(verify, bool) else os.fspath(verify), None
    authorities, certificate = (file and os.path.abspath(file) for file in files)
    return {"verify": verify is not False, "authorities": authorities, "certificate": certificate}


@contextmanager
def witnessed(id: str, endpoint: Endpoint, tls: dict[str, Any] | None, lease: float) -> Iterator[None]:
    """Where no witness can be started, the worker has only its own heartbeats."""
    url, pid, process = endpoint.calls_url, os.getpid(), None
    is_python = Path(sys.executable or "").name.lower().startswith(("python", "pypy"))
    settings = {
        **{"id": id, "pid": pid, "lease": lease, "token": endpoint.token},
        **{"host": url.raw_host, "port": url.port, "path": url.raw_path},
        "tls": tls if url.scheme == "https" else None,
    }
    try:
        if is_python and (url.scheme == "http" or tls is not None):
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", _PROGRAM],
                stdin=subprocess.PIPE,  # Which keeps the token out of the command line and the environment.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
            assert process.stdin is not None
            process.stdin.write(json.dumps(settings).encode() + b"\n")
    except OSError as error:
        logger.warning("A handler that holds the GIL for %g s will lose its job: %s", lease, error)
    try:
        yield
    finally:
        if process is not None and os.getpid() == pid:
            with process, suppress(OSError):
                process.kill()
                process.wait()  # Before its input closes, which it would take for a death.
