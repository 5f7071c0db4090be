"""A check is only worth something if it can fail, so each of these breaks the engine and must be caught."""

import pytest

from tests.simulation.users import User
from tests.simulation.world import simulate


def nothing(*_):
    pass


async def nothing_later(*_):
    pass


# What is replaced, what with, and the promise that this breaks.
BUGS = {
    "a reply before the commit": (
        "persistence.journal.journal.Journal.flushed",
        nothing_later,
        "stored first",
    ),
    "an evicted run's timer is forgotten": ("actors.parking.waker.Waker.left_memory", nothing, "progress"),
    "a claim does not wait for a page": (
        "actors.paging.overflow.Overflow.comes_first",
        nothing,
        "claim order",
    ),
    "a new leader forgets the limits' places": ("actors.queues.limiter.Limiter.restore", nothing, "limits"),
    "stored counts are not read": ("persistence.journal.counts.Counts.load", nothing, "counts"),
    "references are not counted": ("persistence.blobs.uses._uses", lambda *_: (), "no blob missing"),
    "swept bytes are left behind": ("actors.blobs.sweeper.Sweeper._delete", nothing_later, "no orphan"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught_and_names_its_seed(bug, monkeypatch):
    target, replacement, promise = BUGS[bug]
    monkeypatch.setattr(f"callboard.{target}", replacement)
    if promise in ("claim order", "limits"):  # These need deep queues, which plain jobs make soonest.
        monkeypatch.setattr(User, "submit", User.enqueue)
    for seed in range(300):
        try:
            simulate(seed)
        except AssertionError as violation:
            if str(violation).startswith(promise):
                assert f"--from {seed} " in violation.__notes__[0]
                return
    pytest.fail(f"no seed broke the promise: {promise}")
