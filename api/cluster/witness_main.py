"""The program of a remote worker's witness. It uses only the standard library, so that it stays small."""

import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

_VOUCHES_PER_LEASE = 5
_LOOK_EVERY = 0.5
_TRIES_TO_REPORT_DEATH = 3


def _call(settings: dict[str, Any], method: str, **arguments: object) -> bool:
    import http.client
    import ssl

    host, port, timeout = settings["host"], settings["port"], max(settings["lease"] / 3, 1)
    body = {"calls": [{"method": method, "args": {"worker_id": settings["id"], **arguments}}]}
    headers = {"Authorization": f"Bearer {settings['token']}", "Content-Type": "application/json"}
    with suppress(OSError, http.client.HTTPException):
        if (tls := settings["tls"]) is None:
            connection = http.client.HTTPConnection(host, port, timeout=timeout)
        else:
            if "context" not in tls:
                context = ssl.create_default_context(cafile=tls["authorities"])
                if not tls["verify"]:
                    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
                if tls["certificate"] is not None:
                    context.load_cert_chain(tls["certificate"], password="")
                tls["context"] = context
            connection = http.client.HTTPSConnection(host, port, timeout=timeout, context=tls["context"])
        try:
            connection.request("POST", settings["path"], json.dumps(body), headers)
            return b'"value"' in connection.getresponse().read(4096)
        finally:
            connection.close()
    return False


def main() -> None:
    # A service manager signals every process of a service, and the worker may take long to drain.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    settings, died = json.loads(sys.stdin.readline()), threading.Event()

    def await_end_of_input() -> None:
        os.read(0, 1)
        died.set()

    threading.Thread(target=await_end_of_input, daemon=True).start()
    lease, is_child = settings["lease"], os.getppid() == settings["pid"]
    due_at = time.monotonic() + lease / _VOUCHES_PER_LEASE
    # A process that the worker has forked may keep the pipe open, so the parent's pid is watched too.
    while not died.wait(min(_LOOK_EVERY, lease / 10)) and (not is_child or os.getppid() == settings["pid"]):
        if time.monotonic() >= due_at:
            due_at = time.monotonic() + lease / _VOUCHES_PER_LEASE
            _call(settings, "vouch", extend=lease)
    for _ in range(_TRIES_TO_REPORT_DEATH):
        if _call(settings, "detach", died=True):
            return
        time.sleep(_LOOK_EVERY)


if __name__ == "__main__":
    main()
