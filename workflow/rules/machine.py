"""Every message that a run can be sent.

Each function takes a turn, appends facts to its run and effects to the turn, and does nothing else. One that
refuses its message raises before it has changed anything.
"""

from difflib import get_close_matches

from ..errors import Conflict, NotFound
from ..flows import rules as function_rules
from ..state.job import Job
from ..state.run import Run
from ..state.states import (
    CACHE_HIT,
    CANCELLED,
    COMPENSATED,
    COMPENSATING,
    COMPENSATION_FAILED,
    COMPLETED,
    FAILED,
    LIVE_JOB,
    PAUSED,
    PENDING,
    READY,
    RUNNING,
    UNSETTLED_STEP,
    WAITING_APPROVAL,
)
from ..state.step import CANCEL, DEADLINE, FAILURE, HALT, UNDO_BUSY, StepRun
from ..values.codec import Json, error_text
from . import advance, compensation, fan_out, going_back, keys
from .cache_key import cache_key
from .retry import last_first, steps_to_reset
from .turn import RUN_DEADLINE, WHOLE_RUN, ChildEnded, Expand, Order, Remember, StopJob, Turn, Wake

_JOB_CANCELLED = "job was cancelled"


def start(turn: Turn, paused: bool = False) -> None:
    turn.run.started(turn.now, _set_deadline(turn))
    turn.due += [step for step in turn.run.steps if not step.waiting]
    _go(turn, paused)


def _set_deadline(turn: Turn) -> float | None:
    timeout = turn.run.definition.timeout
    if timeout is None:
        return None
    turn.effects.append(Wake(RUN_DEADLINE, turn.now + timeout))
    return turn.now + timeout


def _go(turn: Turn, paused: bool) -> None:
    if paused:
        turn.run.moved(turn.now, PAUSED)
    advance.advance(turn)


def recover(turn: Turn) -> None:
    """Asks again for whatever is not stored: timers, cache look-ups, and the rest of an expansion or stop."""
    run = turn.run
    if run.state == COMPENSATING:
        return compensation.begin(turn)
    if run.stored_in_retry and _retries_in_slices(run):
        return _reset_in_slices(turn)
    if run.deadline_at is not None:
        turn.effects.append(Wake(RUN_DEADLINE, run.deadline_at))
    advance.recount(turn)
    if run.awaits_key and run.stop is None:
        return keys.take_turn(turn)
    cut_short = run.stop is not None and len(run.steps) > advance.STEPS_PER_TURN
    if cut_short:  # The last leader may not have reached every step.
        advance.stop_steps(turn)
    for step in run.steps:
        if cut_short and advance.is_stopping(run, step):
            continue
        if step.state != PENDING and step.state in UNSETTLED_STEP:
            step.spec.traits.recover(turn, step)
            # Its job may have been waiting outside memory, where the stop had yet to reach it.
            if step.state == READY and advance.is_stopping(run, step):
                advance.stop_job(turn, step)
    advance.advance(turn)


# From the queues, the timers, the cache and other runs


def take_claim(run: Run, job: Job) -> bool:
    """Takes a graph's claim that has no effect, and so needs no turn. False for any other."""
    index, item = run.definition.by_name[job.step or ""].index, job.item
    step = run.steps[index]
    if item is None:
        if step.state != READY or step.job_id != job.id:
            return False
        run.step_claimed(job.claimed_at, index)
        return True
    if step.state != RUNNING or (items := step.fan).ids[item] != job.id:
        return False
    if len(items.unclaimed) >= fan_out.MOST_UNCLAIMED and not items.yielded:  # It makes room for more.
        return False
    items.unclaimed.discard(item)
    run.item_claimed(job.claimed_at, index, item)
    return True


def job_changed(turn: Turn, job: Job, state: str) -> None:
    """`state` is the one that the job entered; it may have moved on since."""
    run = turn.run
    if run.flow is not None:
        return function_rules.job_changed(turn, job, state)
    step = run.steps[run.definition.by_name[job.step or ""].index]
    if job.compensation:
        if step.state == COMPENSATING and step.undo_job_id == job.id:
            _compensator_changed(turn, step, job, state)
        return
    # Only a run that was aborted leaves jobs behind whose steps no longer wait for them.
    if step.state != RUNNING and step.state != READY:
        return
    if job.item is not None:
        if step.fan.ids[job.item] == job.id:
            _item_job_changed(turn, step, job, job.item, state)
    elif step.job_id != job.id:
        return
    elif state == RUNNING:
        return run.step_claimed(turn.now, step.spec.index)
    elif state == COMPLETED:
        advance.succeed(turn, step, job.result or "null", key=step.cache_key and _key_as_run(turn, step, job))
        if step.cache_key is not None and step.spec.compensate is None:
            turn.effects.append(Remember(step.cache_key, job.task, job.result or "null", step.spec.cache_ttl))
    elif state in LIVE_JOB:
        run.step_requeued(turn.now, step.spec.index, _last_error(job), job.due_at, job.timed_out)
        if run.rollback_declined:
            advance.stop_job(turn, step)
    elif state == CANCELLED and advance.is_stopping(run, step):
        was_lost = job.failures is not None and job.failures[-1].ending in ("lost", "released")
        advance.cancel(turn, step, was_lost and run.rollback_declined and step.spec.compensate is not None)
    else:
        advance.fail(turn, step, _final_error(job), job.timed_out)
    advance.advance(turn)


def _key_as_run(turn: Turn, step: StepRun, job: Job) -> str | None:
    """The cache key for the version of the task that actually ran, or None if that is unknown."""
    # A plain HTTP worker declares no tasks, so there is no other version to use.
    if job.watched or turn.world.as_run is None:
        return step.cache_key
    declared = turn.world.as_run(job)
    return None if declared is None else cache_key(turn.run, step.spec, declared, job.leading)


def _last_error(job: Job) -> str | None:
    return job.failures[-1].error if job.failures else None


def _final_error(job: Job) -> str:
    return _JOB_CANCELLED if job.state == CANCELLED else job.error or job.state


def _item_job_changed(turn: Turn, step: StepRun, job: Job, item: int, state: str) -> None:
    unclaimed = step.fan.unclaimed
    was_full = len(unclaimed) >= fan_out.MOST_UNCLAIMED
    unclaimed.discard(item)
    if state == RUNNING:
        turn.run.item_claimed(turn.now, step.spec.index, item)
        if was_full:
            fan_out.start_more_later(turn, step)
    elif state == COMPLETED:
        result = job.result or "null"
        if fan_out.only_counts(turn, step, result):
            turn.run.item_succeeded(turn.now, step.spec.index, item, result)
        else:
            _item_ended(turn, step, item, result)
    elif state in LIVE_JOB:
        turn.run.item_requeued(turn.now, step.spec.index, item, _last_error(job), job.timed_out)
    else:
        _item_ended(turn, step, item, None, _final_error(job), state == CANCELLED, job.timed_out)


def _item_ended(
    turn: Turn,
    step: StepRun,
    item: int,
    result: Json | None,
    error: str = "",
    cancelled: bool = False,
    timed_out: bool = False,
    child: ChildEnded | None = None,
) -> None:
    run, index = turn.run, step.spec.index
    was_cut_short = advance.is_stopping(run, step) or fan_out.doomed(turn, step)
    if result is not None:
        run.item_succeeded(turn.now, index, item, result)
    else:
        # A cancel that this step did not ask for is a failure.
        run.item_ended(
            turn.now, index, item, CANCELLED if cancelled and was_cut_short else FAILED, error, timed_out
        )
    if child is not None and (child.standing is not None or child.any_undone):
        run.child_stood(turn.now, index, child.run_id, child.standing, child.any_undone)
    if not was_cut_short:
        fan_out.stop_if_doomed(turn, step)
    advance.advance_items(turn, step)


def _compensator_changed(turn: Turn, step: StepRun, job: Job, state: str) -> None:
    run, index = turn.run, step.spec.index
    if state in LIVE_JOB:
        return run.undo_attempted(turn.now, index, state, None if state == RUNNING else _last_error(job))
    if state == COMPLETED:
        run.undo_ended(turn.now, index, COMPENSATED, None)
    else:
        run.undo_ended(turn.now, index, COMPENSATION_FAILED, _final_error(job))
    compensation.advance(turn, [step])


def child_ended(turn: Turn, child: ChildEnded) -> None:
    run, item = turn.run, child.parent.item
    if run.flow is not None:
        return function_rules.child_ended(turn, child)
    step = run.step(child.parent.step)
    if step.children is not None and step.children.standing.get(child.run_id) == UNDO_BUSY:
        run.child_stood(turn.now, step.spec.index, child.run_id, child.standing, child.any_undone)
        if run.state == COMPENSATING:
            compensation.advance(turn, [step])
    elif step.state == RUNNING and step.fan.ids[item : item + 1] == [child.run_id]:
        error = f"child workflow {child.run_id} {child.state}" + (f": {child.error}" if child.error else "")
        cancelled = child.by_cancel and child.state != COMPENSATION_FAILED
        _item_ended(
            turn, step, item, child.result, error_text(error, turn.world.limits), cancelled, child=child
        )
        advance.advance(turn)


def parent_orders(turn: Turn, order: Order, number: int | None) -> None:
    run = turn.run
    if order in ("retry", "retry_paused"):
        _retry(turn, paused=order == "retry_paused")
    elif order in ("undo", "undo_cancelled"):
        run.recalled(turn.now, CANCEL if order == "undo_cancelled" else None)
        compensation.begin(turn)
    elif order == "keep":
        compensation.keep(turn)
    elif order == "withdraw":
        compensation.withdraw(turn)
    elif run.state not in (RUNNING, PAUSED):
        return
    elif order in ("pause", "resume"):
        advance.set_paused(turn, order == "pause")
    elif number != run.obeyed:
        advance.stop(turn, CANCEL, advance.PARENT_ENDED, order == "abandon", number)
        advance.advance(turn)


def wake(turn: Turn, index: int, at: float) -> None:
    run = turn.run
    if run.awaits_key:
        return keys.take_turn(turn)
    if index == RUN_DEADLINE:
        if run.deadline_at == at and run.state in (RUNNING, PAUSED) and run.to_reset is None:
            advance.stop(turn, DEADLINE, f"workflow timed out after {run.definition.timeout:.10g}s")
    elif (step := run.steps[index]).due_at == at:
        step.spec.traits.wake(turn, step)
    advance.advance(turn)


def expand(turn: Turn, index: int) -> None:
    if index == WHOLE_RUN:
        return _go_on(turn)
    step = turn.run.steps[index]
    if step.state == RUNNING and step.fan.yielded:
        step.fan.yielded = False
        advance.advance_items(turn, step)
        advance.advance(turn)


def _go_on(turn: Turn) -> None:
    """With whatever had too many steps for one turn."""
    if turn.run.to_reset is not None:
        _reset_more(turn)
    elif turn.run.state == COMPENSATING:
        compensation.advance(turn, turn.take_up(compensation.STEPS_AT_ONCE))
    else:
        advance.take_up(turn)


def stop_more(turn: Turn, index: int) -> None:
    if index == WHOLE_RUN:
        advance.stop_more_steps(turn)
        return advance.advance(turn)
    if turn.run.flow is not None:
        return function_rules.stop_more(turn)
    step = turn.run.steps[index]
    if step.state == RUNNING and step.items is not None:
        fan_out.stop_more(turn, step)


def cache_answered(turn: Turn, index: int, retries: int, key: str, result: Json | None) -> None:
    """`retries` is the run's count when it asked: an answer from before a retry is for other inputs."""
    step = turn.run.steps[index]
    if step.state != PENDING or retries != turn.run.retries:
        return
    if result is None:
        advance.start_task(turn, step, key)
    else:
        advance.succeed(turn, step, result, CACHE_HIT)
    advance.advance(turn)


def abort(turn: Turn, error: str) -> None:
    """Ends a run whose rules raised. It relies on nothing but the states, and undoes nothing."""
    run = turn.run
    if not run.live:
        return
    turn.due.clear()
    run.put_off = run.to_stop = run.to_reset = None
    run.stopped(turn.now, HALT, error, False)
    if run.flow is not None:
        function_rules.abort(turn, error)
    for step in run.steps:
        if step.state == COMPENSATING:
            run.undo_ended(turn.now, step.spec.index, COMPENSATION_FAILED, error)
        elif step.state in UNSETTLED_STEP:
            if step.job_id is not None:
                turn.effects.append(StopJob(step.job_id, error, let_finish=False))
            elif step.items is not None:
                turn.effects += fan_out.stops(run, step, error)
            run.step_ended(turn.now, step.spec.index, CANCELLED, FAILURE, error, False)
    compensation.end(turn, COMPENSATION_FAILED if run.state == COMPENSATING else FAILED)


# From users


def _require_going(run: Run, action: str) -> None:
    if run.state == COMPENSATING:
        raise Conflict(f"cannot {action} run {run.id}: it is being rolled back", "compensating")
    if not run.live:
        raise Conflict(f"cannot {action} run {run.id}: it has already ended ({run.state})", "ended")


def cancel(turn: Turn, compensate: bool) -> None:
    _require_going(turn.run, "cancel")
    advance.stop(turn, CANCEL, "cancelled by user", rollback_declined=not compensate)
    advance.advance(turn)


def set_paused(turn: Turn, paused: bool) -> None:
    _require_going(turn.run, "pause" if paused else "resume")
    advance.set_paused(turn, paused)


def check_retry(run: Run, from_step: str | None = None, force: bool = False) -> int | None:
    """Gives the index of the step to go back to, if there is one."""
    if run.parent is not None:
        raise Conflict(f"run {run.id} is a child; retry its top-level run, {run.parent.root_id}", "child")
    if run.live:
        raise Conflict(f"cannot retry run {run.id}: it is still {run.state}", "not_ended")
    if from_step is not None:
        return going_back.check(run, from_step, force)
    if run.state == COMPLETED:
        raise Conflict(f"cannot retry run {run.id}: it completed; name a step to redo it from", "completed")
    # A function goes back only as it starts, so one cancelled while it waited for its key has yet to.
    never_began = run.flow is not None and run.steps[0].started_at is None
    return 0 if never_began and run.redone and run.state != COMPENSATION_FAILED else None


def retry(turn: Turn, from_step: str | None = None, force: bool = False) -> None:
    _retry(turn, False, check_retry(turn.run, from_step, force))


def _retry(turn: Turn, paused: bool, from_index: int | None = None) -> None:
    if turn.run.state == COMPENSATION_FAILED:
        return compensation.resume(turn)
    if turn.run.state == COMPLETED:
        compensation.withdraw(turn)
    turn.run.revived(turn.now, _set_deadline(turn), from_index)
    if _retries_in_slices(turn.run):
        return _reset_in_slices(turn)
    for step, undone, afresh in steps_to_reset(turn.run, turn.run.redone):
        turn.run.step_reset(turn.now, step.spec.index, undone, afresh)
    advance.recount(turn)
    _go(turn, paused)


def _retries_in_slices(run: Run) -> bool:
    """A child's retry is one turn, because its parent's next order cannot wait as a command can."""
    return run.parent is None and len(run.steps) > advance.STEPS_PER_TURN


def _reset_in_slices(turn: Turn) -> None:
    turn.run.put_off, turn.run.to_reset = None, last_first(turn.run)
    _reset_more(turn)


def _reset_more(turn: Turn) -> None:
    """Nothing starts, and the deadline does not strike, until the last step is reset."""
    run = turn.run
    for count, reset in enumerate(run.to_reset or (), 1):
        if reset is not None:
            step, undone, afresh = reset
            run.step_reset(turn.now, step.spec.index, undone, afresh)
        if count == advance.STEPS_PER_TURN:
            turn.world.allowance -= count
            return turn.effects.append(Expand(WHOLE_RUN))
    run.to_reset = None
    if run.awaits_key:
        return keys.take_turn(turn)
    if run.deadline_at is not None:
        turn.effects.append(Wake(RUN_DEADLINE, run.deadline_at))
    advance.recount(turn)
    advance.advance(turn)


def decide(
    turn: Turn,
    name: str,
    approved: bool,
    by: str | None,
    data: Json,
    reason: str | None,
    key: str | None,
    call: int | None = None,
) -> None:
    run = turn.run
    if run.flow is not None:
        return function_rules.decide(turn, name, approved, by, data, reason, key, call)
    if call is not None:
        raise NotFound(f"run {run.id} has no call {call}")
    if name not in run.definition.by_name:
        gates = [spec.name for spec in run.definition.steps if spec.traits.takes_decision]
        hint = "".join(f"; did you mean {near!r}?" for near in get_close_matches(name, gates[:1000], n=1))
        raise NotFound(f"run {run.id} has no step {name!r}{hint}")
    step = run.step(name)
    if not step.spec.traits.takes_decision:
        raise Conflict(f"step {name!r} is not a gate", "not_a_gate")
    if step.decision is not None:
        if key is not None and (key, approved) == (step.decision.idempotency_key, step.decision.approved):
            return
        verdict = "approved" if step.decision.approved else "rejected"
        decider = f" by {step.decision.by}" if step.decision.by else ""
        raise Conflict(f"gate {name!r} was already {verdict}{decider}", "already_decided")
    # In a large run, a stop may not have reached the gate yet.
    state = CANCELLED if step.state in UNSETTLED_STEP and advance.is_stopping(run, step) else step.state
    if state not in UNSETTLED_STEP:
        raise Conflict(f"gate {name!r} can no longer be reached: it is {state}", "unreachable")
    run.decided(turn.now, step.spec.index, approved, by, data, reason, key)
    if step.state == WAITING_APPROVAL:
        advance.apply_decision(turn, step)
        advance.advance(turn)
