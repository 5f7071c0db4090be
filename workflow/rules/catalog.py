"""The tasks that have been declared, and the options that their jobs resolve to."""

from typing import Any

from ..definition.task_spec import Limit, TaskDeclaration
from ..options import JobOptions, Overrides, resolve_options

_MOST_REMEMBERED = 10_000


class Catalog:
    """Workers declare tasks for everyone. A tenant's own declaration stands in until one does."""

    __slots__ = ("_resolved", "default_queue", "limited", "limits", "of_tenants", "shared")

    def __init__(self, default_queue: str = "default") -> None:
        self.default_queue = default_queue
        self.shared: dict[str, TaskDeclaration] = {}
        self.of_tenants: dict[tuple[str, str], TaskDeclaration] = {}
        self.limited: dict[str, TaskDeclaration] = {}
        """The shared tasks that have limits."""
        self.limits: dict[str, Limit] = {}
        """By name. The latest declaration of a limit holds for every task that shares it."""
        self._resolved: dict[tuple[str, str, Overrides, str | None], JobOptions] = {}

    def declare(self, task: TaskDeclaration, tenant: str | None = None) -> bool:
        """Tells whether anything changed."""
        if tenant is None:
            self.limits.update((limit.name, limit) for limit in task.limits)
            known, self.shared[task.name] = self.shared.get(task.name), task
            if task.limits:
                self.limited[task.name] = task
            else:
                self.limited.pop(task.name, None)
        else:
            known, self.of_tenants[tenant, task.name] = self.of_tenants.get((tenant, task.name)), task
        if known == task:
            return False
        self._resolved.clear()
        return True

    def find(self, tenant: str, task: str) -> TaskDeclaration | None:
        return self.shared.get(task) or self.of_tenants.get((tenant, task))

    def options(
        self, tenant: str, task: str, overrides: Overrides, run_queue: str | None = None
    ) -> JobOptions:
        """What was set on the job, else declared on the task, else the default."""
        key = (tenant, task, overrides, run_queue)
        options = self._resolved.get(key)
        if options is None:
            declared = self.find(tenant, task)
            chosen: dict[str, Any] = dict(
                (
                    ("queue", run_queue or self.default_queue),
                    *(declared.options if declared else ()),
                    *overrides,
                )
            )
            if len(self._resolved) >= _MOST_REMEMBERED:
                self._resolved.clear()
            options = self._resolved[key] = resolve_options(chosen)
        return options
