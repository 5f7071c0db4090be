"""A check is only worth something if it can fail, so each of these breaks the engine and must be caught."""

import pytest
from callboard.actors.keys.line import Line
from callboard.actors.signals.held import Shelf
from callboard.actors.streams.keeper import OpenStreams
from callboard.workflow.state.inbox import Inbox

from tests.model.plans import Plan, StepPlan
from tests.simulation.users import User
from tests.simulation.world import simulate


def nothing(*_, **options):
    pass


async def nothing_later(*_):
    pass


def joins_at_the_front(line, entry, append=Line.append):
    append(line, entry)
    if entry.id in line.waiting:
        line.waiting = {entry.id: entry} | line.waiting


def forgets_the_holder(line, *rows, learn=Line.learn):
    learn(line, *rows)
    line.holder = None


def newest_first(inbox, name, take=Inbox.take):
    inbox.queues[name].rotate()
    return take(inbox, name)


def drops_an_item(streams, job, kind, before, entries, add_for=OpenStreams.add_for):
    return add_for(streams, job, kind, before, entries[:1] + entries[2:])


def taken_in_reverse(shelf, most, take=Shelf.take):
    return take(shelf, most)[::-1]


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
    "a line is read without its holder": ("actors.keys.line.Line.learn", forgets_the_holder, "one active"),
    "a newcomer jumps the line": ("actors.keys.line.Line.append", joins_at_the_front, "key order"),
    "a job keeps its old arguments": ("actors.queues.live_jobs.LiveJobs.replace", nothing, "no trigger lost"),
    "a newcomer cancels nothing": ("actors.keys.lines.Lines._cancel_before", nothing, "conflict"),
    "a newcomer never has a rival": ("actors.keys.lines.Lines.rival", nothing, "conflict"),
    "a debounce does not wait": ("workflow.rules.keys.Keyed.quiet_at", lambda _, __, now: now, "debounce"),
    "held signals are not given": ("actors.signals.held.HeldSignals.give", nothing, "no signal lost"),
    "unread signals start no run": ("actors.signals.starts.Starts.key_left", nothing, "no signal lost"),
    "a repeated signal is taken": ("workflow.rules.signals.is_repeat", nothing, "read once"),
    "the newest signal is read first": ("workflow.state.inbox.Inbox.take", newest_first, "read once"),
    "held signals come in reverse": ("actors.signals.held.Shelf.take", taken_in_reverse, "signal order"),
    "items that are sent again are stored": (
        "actors.streams.keeper._taken",
        lambda *_: 0,
        "no gap",
    ),
    "an item is dropped": ("actors.streams.keeper.OpenStreams.add_for", drops_an_item, "no gap"),
    "a rerun keeps its idempotency keys": ("workflow.state.step.StepRun.did_work", lambda _: False, "rerun"),
    "a rerun does twice what stands": ("workflow.rules.going_back.standing_effects", lambda _: [], "rerun"),
}
OF_KEYS = ("one active", "key order", "no trigger lost", "conflict", "debounce")
OF_SIGNALS = ("no signal lost", "read once", "signal order")


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught_and_names_its_seed(bug, monkeypatch):
    target, replacement, promise = BUGS[bug]
    monkeypatch.setattr(f"callboard.{target}", replacement)
    if promise in ("claim order", "limits"):  # These need deep queues, which plain jobs make soonest.
        monkeypatch.setattr(User, "submit", User.enqueue)
    # Only the kind of seed that can find it is played.
    if promise == "rerun":
        monkeypatch.setattr(User, "retry", User.rerun)
        saga = Plan("w", [StepPlan("a", compensate=True)])
        monkeypatch.setattr("tests.simulation.workload.random_plan", lambda _: saga)
    kind = (0, 1) if promise in OF_SIGNALS else (1, 0) if promise in OF_KEYS else None
    monkeypatch.setattr("tests.simulation.world.KEYED_SHARES", {kind: 1})
    for seed in range(300):
        try:
            simulate(seed)
        except AssertionError as violation:
            if str(violation).startswith(promise):
                assert f"--from {seed} " in violation.__notes__[0]
                return
    pytest.fail(f"no seed broke the promise: {promise}")
