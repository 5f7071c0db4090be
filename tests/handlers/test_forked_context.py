import os

import pytest
from callboard import Context, Unavailable

from tests.actors.worker_rig import result


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
async def test_a_forked_child_that_enqueues_is_refused_and_does_not_hang():
    def handler(ctx: Context):
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with pytest.raises(Unavailable, match="forked"):
            ctx.enqueue_blocking("mail")

    assert await result(handler) == 0
