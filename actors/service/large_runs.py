"""Makes the view of a run that has too many steps for one turn."""

import asyncio
from typing import Final

from ...workflow.state.context import ContextView
from ...workflow.state.run import Run
from ..contract.views import RunView, StepView
from ..leader.hub import Hub
from ..runtime.off_loop import over_steps
from .base import not_found
from .history import events
from .view_builders import context_view, run_view, step_view

STEPS_PER_SLICE: Final = 1000


async def view_in_slices(hub: Hub, run: Run) -> RunView:
    """It shows one instant, as any view does: the steps that change meanwhile are looked at again."""
    steps: dict[str, StepView] = {}
    seen = run.log_start + len(run.log)
    for start in range(0, len(run.steps), STEPS_PER_SLICE):
        steps.update((step.spec.name, step_view(step)) for step in run.steps[start : start + STEPS_PER_SLICE])
        await asyncio.sleep(0)

    while True:
        if (skipped := seen - run.log_start) < 0:
            facts = await hub.reader.facts(run.id, seen, min(run.log_start, seen + STEPS_PER_SLICE))
            if not facts:
                raise not_found("workflow", run.id)  # Retention has just deleted it.
        else:
            facts = run.log[skipped : skipped + STEPS_PER_SLICE]
        changed = {event.step for event in events(run.definition, facts, seen + 1)}
        steps.update((name, step_view(run.step(name))) for name in changed if name is not None)
        seen += len(facts)
        if seen == run.log_start + len(run.log):
            break
        await asyncio.sleep(0)

    view, context = run_view(hub, run, steps), ContextView(run.context, run.context.position)
    view.context = await over_steps(len(steps), context_view, context)
    return view
