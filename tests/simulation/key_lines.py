"""What must hold of the work that shares a key.

The lines are worked out from when work was stored, began and ended, and not from the engine's `turn`.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import orjson
from callboard.workflow.rules.keys import SUPERSEDED

_SIGNS_OF_WORK = {"queued", "parked", "expanded", "succeeded", "undo_began", "signal_read"}


@dataclass(eq=False)
class Stay:
    """One time that a job or run is in its key's line. A retry begins another."""

    id: str
    line: tuple
    name: str
    created_at: float
    arrived: int
    """A count of batches, as `began` and `left` are."""
    rejoined: bool
    metadata: str
    began: int | None = None
    began_at: float | None = None
    left: int | None = None
    stopped: bool = False
    """It was cancelled, or is a run that is being rolled back."""
    rivals: list = field(default_factory=list)
    """Those of its name that were ahead of it, and still unfinished after the batch that brought it."""

    def is_ahead_of(self, other):
        if self.arrived != other.arrived:
            return self.arrived < other.arrived
        # Only the ids of one generator, which end alike, are sure to rise.
        in_order = self.id[-10:] == other.id[-10:] and self.id < other.id
        return in_order and not (self.rejoined or other.rejoined)


@dataclass(eq=False)
class Trigger:
    """A call with a key."""

    cause: str
    line: tuple
    name: str
    on_conflict: str
    asked: int
    answered: int | None = None


class KeyLines:
    def __init__(self, dice, record):
        self._dice, self._record = dice, record
        self.stays = defaultdict(list)
        """By the id of the job or run."""
        self._lines = defaultdict(list)
        self._triggers = {}
        self._doomed = []
        self._changed = []

    # The disk

    def job_changed(self, job):
        stay = self._stay(job, ("job", job.tenant, job.key), job.task, job.metadata)
        if job.deliveries:
            self._begin(stay, job.claimed_at)
        marks = orjson.loads(job.metadata)
        if marks.get("most") and not job.deliveries and "replayed_from_dead_letter" not in marks:
            assert job.due_at <= job.created_at + marks["most"], f"debounce: {job.id} waits past its cap"
        if job.ended_at is not None:
            stay.stopped = job.state == "cancelled"
            self._check_stop(stay, job.error)
            self._leave(stay)

    def run_changed(self, run, fact):
        """Call it once the fact has been applied."""
        if not run.live and fact[0] != "moved":
            return
        stay = self._stay(run, ("run", run.tenant, run.key), run.definition.name, run.metadata)
        if fact[0] in _SIGNS_OF_WORK:
            self._begin(stay, fact[1])
        stay.stopped |= run.state == "compensating" or run.stop in ("cancel", "deadline")
        if fact[0] == "stopped":
            self._check_stop(stay, fact[3])
        if not run.live:
            self._leave(stay)

    def _stay(self, work, line, name, metadata):
        stays = self.stays[work.id]
        if not stays or stays[-1].left is not None:
            self._dice.counts["runs that rejoined a line"] += bool(stays)
            stays.append(
                Stay(work.id, line, name, work.created_at, self._record.batches, bool(stays), metadata)
            )
            self._lines[line].append(stays[-1])
        stay = stays[-1]
        if metadata != stay.metadata:
            assert stay.began is None and not stay.rejoined, (
                f"no trigger lost: {work.id} is replaced too late"
            )
            stay.metadata = metadata
        self._changed.append(stay)
        return stay

    def _begin(self, stay, at):
        if stay.began is None:
            stay.began, stay.began_at = self._record.batches, at
            self._dice.counts[f"{stay.line[0]}s that waited for a key"] += bool(stay.rivals)
            marks = orjson.loads(stay.metadata)
            if "quiet_at" in marks and self._record.clock_is_steady and not stay.rejoined:
                self._dice.counts["debounces"] += 1
                soonest = min(marks["quiet_at"], stay.created_at + (marks["most"] or float("inf")))
                soonest = 0 if "replayed_from_dead_letter" in marks else soonest
                assert at >= soonest - 1e-3, f"debounce: {stay.id} began {soonest - at} seconds early"

    def _check_stop(self, stay, error):
        if error == SUPERSEDED:
            self._dice.counts[f"{stay.line[0]}s cancelled by a newcomer"] += 1
            assert self._may_be_doomed(stay), f"conflict: no later call asked to cancel {stay.id}"

    def _may_be_doomed(self, stay, before=float("inf")):
        """Whether a call that came after it, and before that batch, asked to cancel it."""
        return any(
            (each.line, each.name, each.on_conflict) == (stay.line, stay.name, "cancel")
            and (each.answered is None or each.answered >= stay.arrived)
            and each.asked < before
            for each in self._triggers.values()
        )

    def _leave(self, stay):
        stay.left = self._record.batches
        self._lines[stay.line].remove(stay)

    def batch_ended(self):
        now, changed, self._changed = self._record.batches, self._changed, []
        for stay in dict.fromkeys(changed):
            others = [each for each in self._lines[stay.line] if each is not stay]
            ahead = [each for each in others if each.is_ahead_of(stay)]
            if stay.arrived == now:
                stay.rivals = [each for each in ahead if each.name == stay.name]
            if stay.began == now:
                active = [e.id for e in others if e.began is not None and (e.began < now or not stay.left)]
                assert not active, f"one active: {stay.id} began beside {active}, for {stay.line}"
                assert not ahead, f"key order: {stay.id} began before {ahead[0].id}, for {stay.line}"

    # Calls

    def asking(self, cause, line, name, on_conflict):
        self._triggers[cause] = Trigger(cause, line, name, on_conflict, self._record.batches)

    def answered(self, cause, id, created):
        trigger = self._triggers[cause]
        trigger.answered = self._record.batches
        stays, policy = self.stays.get(id), trigger.on_conflict
        assert stays, f"stored first: {cause} is acknowledged as {id}, unstored"
        first = stays[0]
        assert (first.line, first.name) == (trigger.line, trigger.name), f"conflict: {cause} was given {id}"
        self._dice.counts[f"{first.line[0]}s {'made' if created else 'met'} by {policy}"] += 1
        if created:
            assert first.arrived > trigger.asked, f"conflict: {cause} is said to have made {id}"
            self._check_newcomer(first, policy)
        elif policy == "skip":
            left = stays[-1].left
            assert left is None or left > trigger.asked, f"no trigger lost: {cause} gave way to {id}, ended"
            return
        else:
            assert policy == "replace", f"no trigger lost: {cause} made nothing"
            past = first.began or first.left
            assert not past or past > trigger.asked, f"no trigger lost: {cause} came too late for {id}"
        # Only a replacement that may have come later can stand in for it.
        stored = orjson.loads(first.metadata).get("call")
        other = self._triggers.get(stored)
        assert stored == cause or (
            other
            and other.on_conflict == "replace"
            and (other.answered or first.arrived + 10**9) > trigger.asked
        ), f"no trigger lost: {id} has the arguments of {stored}, and not of {cause}"

    def _check_newcomer(self, stay, policy):
        if policy == "skip":
            in_the_way = stay.rivals
        elif policy == "replace" and not self._came_with_a_retry(stay):
            last = [e for e in stay.rivals if not any(e.is_ahead_of(other) for other in stay.rivals)]
            replaceable = all(not each.rejoined and self._surely_waited(each, stay.arrived) for each in last)
            in_the_way = last if replaceable else []
        else:
            self._doomed += [(rival, stay) for rival in stay.rivals if policy == "cancel"]
            return
        # Work that a cancel has yet to reach counts for nothing, but that cancel must then reach it.
        for rival in in_the_way:
            assert self._may_be_doomed(rival, stay.arrived), (
                f"conflict: {stay.id} did not {policy} {rival.id}"
            )
            self._doomed.append((rival, stay))

    def _came_with_a_retry(self, stay):
        """That run may have been the last in line, and cannot be replaced."""
        others = (each for stays in self.stays.values() for each in stays if each.rejoined)
        return (stay.line, stay.name, stay.arrived) in {(e.line, e.name, e.arrived) for e in others}

    def _surely_waited(self, stay, batch):
        if stay.began is not None and stay.began <= batch:
            return False
        # A run can start, or be stopped or decided on, with no sign of work yet.
        run = self._record.runs.get(stay.id)
        return not run or all(
            fact[0] in ("lined_up", "signalled") for fact in run.facts[: run.facts_by(batch)]
        )

    def check_the_end(self):
        for rival, newcomer in self._doomed:
            # A retry that is under way is finished first, and a stopped one takes its turn to be undone.
            assert rival.stopped and (rival.rejoined or (rival.began or 0) <= newcomer.arrived), (
                f"conflict: {rival.id} was not cancelled by {newcomer.id}"
            )
