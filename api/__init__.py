"""Callboard: a durable workflow engine and job queue."""

from importlib import import_module
from typing import TYPE_CHECKING

# Names are imported on first use, so that the command line starts without loading the engine.
if TYPE_CHECKING:
    from .actors.contract.views import Event as Event
    from .actors.contract.views import JobView as JobView
    from .actors.contract.views import Page as Page
    from .actors.contract.views import RunView as RunView
    from .actors.contract.views import ScheduleView as ScheduleView
    from .actors.contract.views import StepView as StepView
    from .actors.service.run_analysis import RunAnalysis as RunAnalysis
    from .actors.tasks.task import Task as Task
    from .actors.worker.context import Context as Context
    from .app import App as App
    from .client import Client as Client
    from .cluster.peers import Peers as Peers
    from .engine import Engine as Engine
    from .handles import JobHandle as JobHandle
    from .handles import RunHandle as RunHandle
    from .remote_worker import RemoteWorker as RemoteWorker
    from .workflow.definition.builder import Workflow as Workflow
    from .workflow.definition.canvas import Chain as Chain
    from .workflow.definition.canvas import Chord as Chord
    from .workflow.definition.canvas import Group as Group
    from .workflow.definition.canvas import Step as Step
    from .workflow.definition.definition import Definition as Definition
    from .workflow.definition.when import at as at
    from .workflow.errors import AccessDenied as AccessDenied
    from .workflow.errors import CallboardError as CallboardError
    from .workflow.errors import Conflict as Conflict
    from .workflow.errors import EncodingError as EncodingError
    from .workflow.errors import InvalidInput as InvalidInput
    from .workflow.errors import NonRetryable as NonRetryable
    from .workflow.errors import NotFound as NotFound
    from .workflow.errors import OutcomeUnknown as OutcomeUnknown
    from .workflow.errors import Retry as Retry
    from .workflow.errors import StoreError as StoreError
    from .workflow.errors import Unavailable as Unavailable
    from .workflow.errors import WorkflowError as WorkflowError
    from .workflow.size_limits import Limits as Limits
    from .workflow.state.states import JobState as JobState
    from .workflow.state.states import RunState as RunState
    from .workflow.state.states import StepState as StepState
else:
    _EXPORTS = {
        "actors.worker.context": "Context",
        "actors.service.run_analysis": "RunAnalysis",
        "actors.tasks.task": "Task",
        "actors.contract.views": "Event JobView Page RunView ScheduleView StepView",
        "app": "App",
        "client": "Client",
        "cluster.peers": "Peers",
        "engine": "Engine",
        "handles": "JobHandle RunHandle",
        "remote_worker": "RemoteWorker",
        "workflow.definition.builder": "Workflow",
        "workflow.definition.canvas": "Chain Chord Group Step",
        "workflow.definition.definition": "Definition",
        "workflow.errors": "AccessDenied CallboardError Conflict EncodingError InvalidInput NonRetryable "
        "NotFound OutcomeUnknown Retry StoreError Unavailable WorkflowError",
        "workflow.size_limits": "Limits",
        "workflow.state.states": "JobState RunState StepState",
        "workflow.definition.when": "at",
    }
    _HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return value

    def __dir__():
        return __all__
