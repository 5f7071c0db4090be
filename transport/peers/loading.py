"""Loads aiohttp and cryptography when they are first needed. A lone engine on a file needs neither."""

import asyncio
import os
import threading
from importlib import import_module

# A child forked in the middle of an import would inherit half a module, locked for ever.
_importing = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release
    )


async def load(module: str) -> None:
    """In a thread, because it takes a good part of a second and the loop has leases to keep."""

    def import_it() -> None:
        with _importing:
            import_module(f".{module}", __package__)

    await asyncio.to_thread(import_it)
