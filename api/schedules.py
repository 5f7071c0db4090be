"""From what a caller says about a schedule to a checked request."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, Unpack

from .actors.contract.new_jobs import new_jobs
from .actors.contract.requests import NewSchedule
from .actors.leader.schedule import check_schedule
from .new_runs import new_run
from .workflow.definition.builder import Workflow
from .workflow.definition.definition import Definition
from .workflow.definition.task_spec import Declared, TaskDeclaration
from .workflow.errors import InvalidInput
from .workflow.messages import show, suggest
from .workflow.options import Options, check_name
from .workflow.size_limits import Limits

Target: TypeAlias = Declared | str | Workflow | Definition


class ScheduleOptions(Options, total=False):
    """A task takes `payload`, `args` and a job's options; a workflow takes `context` and `queue`."""

    timezone: str | None
    overlap: Literal["allow", "skip"] | None
    metadata: Mapping[str, Any] | None
    payload: Any
    args: Sequence[Any] | None
    context: Any


_FOR_WORKFLOWS = ("timezone", "overlap", "metadata", "context", "queue")
_FOR_TASKS = sorted(ScheduleOptions.__optional_keys__ - {"context"})


def new_schedule(
    name: str, cron: str, target: Target, limits: Limits, **options: Unpack[ScheduleOptions]
) -> NewSchedule:
    """Raises InvalidInput."""
    name = check_name(name, "the schedule's name")
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    is_workflow = isinstance(target, Workflow | Definition)
    kind, known = ("workflow", _FOR_WORKFLOWS) if is_workflow else ("task", _FOR_TASKS)
    for key in given:
        if key not in known:
            other = {"payload": "context", "context": "payload"}.get(key, key)
            raise InvalidInput(f"the schedule of a {kind} has no option {show(key)}{suggest(other, known)}")
    plan = NewSchedule(name, cron, given.pop("timezone", "UTC"), given.pop("overlap", "allow"))
    if isinstance(target, Workflow | Definition):
        plan.run = new_run(target, limits, **given)
    else:
        (plan.job,) = new_jobs(target, [given.pop("payload", None)], limits, **given)
    check_schedule(plan)
    return plan


def declarations_of(target: Target) -> Sequence[TaskDeclaration]:
    if isinstance(target, Workflow | Definition):
        return target.build().declarations
    return () if isinstance(target, str) else (target.declaration,)
