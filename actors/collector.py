"""Makes Python's cycle collector run less often while an engine is open.

By default it runs after every 700 new containers, and each full pass walks every live run and job. An engine
makes such objects by the thousand and frees them by reference count, so those passes find nothing.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

THRESHOLD: Final = 20_000
_PYTHON_DEFAULTS: Final = (700, 2000)

_lock = threading.Lock()
_users = 0
_replaced: int | None = None


@contextmanager
def relaxed_collector() -> Iterator[None]:
    """A threshold that the program has set for itself is left alone."""
    global _users, _replaced
    with _lock:
        _users += 1
        if gc.get_threshold()[0] in _PYTHON_DEFAULTS:
            _replaced = gc.get_threshold()[0]
            gc.set_threshold(THRESHOLD)
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users and _replaced is not None and gc.get_threshold()[0] == THRESHOLD:
                gc.set_threshold(_replaced)
