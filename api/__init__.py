"""Callboard: a durable workflow engine and job queue."""

from importlib import import_module
from typing import TYPE_CHECKING

# Names are imported on first use, so that the command line starts without loading the engine.
if TYPE_CHECKING:
    from .actors.handler_context import Context as Context
    from .actors.run_analysis import RunAnalysis as RunAnalysis
    from .actors.task import Task as Task
    from .actors.views import Event as Event
    from .actors.views import JobView as JobView
    from .actors.views import Page as Page
    from .actors.views import RunView as RunView
    from .actors.views import ScheduleView as ScheduleView
    from .actors.views import StepView as StepView
    from .app import App as App
    from .client import Client as Client
    from .cluster.peers import Peers as Peers
    from .engine import Engine as Engine
    from .handles import JobHandle as JobHandle
    from .handles import RunHandle as RunHandle
    from .remote_worker import RemoteWorker as RemoteWorker
    from .workflow.builder import Workflow as Workflow
    from .workflow.canvas import Chain as Chain
    from .workflow.canvas import Chord as Chord
    from .workflow.canvas import Group as Group
    from .workflow.canvas import Step as Step
    from .workflow.definition import Definition as Definition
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
    from .workflow.limits import Limits as Limits
    from .workflow.states import JobState as JobState
    from .workflow.states import RunState as RunState
    from .workflow.states import StepState as StepState
    from .workflow.when import at as at
else:
    _EXPORTS = {
        "actors.handler_context": "Context",
        "actors.run_analysis": "RunAnalysis",
        "actors.task": "Task",
        "actors.views": "Event JobView Page RunView ScheduleView StepView",
        "app": "App",
        "client": "Client",
        "cluster.peers": "Peers",
        "engine": "Engine",
        "handles": "JobHandle RunHandle",
        "remote_worker": "RemoteWorker",
        "workflow.builder": "Workflow",
        "workflow.canvas": "Chain Chord Group Step",
        "workflow.definition": "Definition",
        "workflow.errors": "AccessDenied CallboardError Conflict EncodingError InvalidInput NonRetryable "
        "NotFound OutcomeUnknown Retry StoreError Unavailable WorkflowError",
        "workflow.limits": "Limits",
        "workflow.states": "JobState RunState StepState",
        "workflow.when": "at",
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
