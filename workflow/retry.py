"""The rules for which steps a retry resets."""

from .rollback import can_be_undone, is_undone
from .states import CACHE_HIT, COMPENSATED, COMPLETED
from .step import WHEN
from .turn import Turn


def reset_steps(turn: Turn) -> None:
    run = turn.run
    # Each holds the steps that are so, and everything downstream of them.
    undone_above: set[int] = set()
    reset_above: set[int] = set()
    for index in run.definition.order:
        step = run.steps[index]
        spec = step.spec
        after_undone = not undone_above.isdisjoint(spec.predecessors)
        after_reset = not reset_above.isdisjoint(spec.predecessors)
        undone = is_undone(step)
        by_when = step.reason == WHEN and step.state != COMPENSATED
        stands = step.state in (COMPLETED, CACHE_HIT) or by_when
        depends_on_failures = spec.condition != "on_success" or by_when
        reset = not stands or undone or after_undone or (after_reset and depends_on_failures)
        # Running it again would do its work twice, with only the second ever undone.
        if step.state == COMPLETED and can_be_undone(step):
            reset = False
        if undone or after_undone:
            undone_above.add(index)
        if reset or after_reset:
            reset_above.add(index)
        if reset:
            run.step_reset(turn.now, index, undone, afresh=step.result is not None or after_undone)
