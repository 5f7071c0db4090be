"""How a child process finds a task: by importing it, since no function is ever pickled."""

import contextlib
import functools
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from ..tasks.binding import BindingError
from ..tasks.signature import layers
from ..tasks.task import Task
from . import django_connections
from .outcomes import summary

# The name that multiprocessing gives a re-imported script, which some libraries know to look for.
_SCRIPT = "__mp_main__"
_importing = False

app_module: str | None = None
"""The module that `--app` named, which may set up what a task's own module needs."""


def refuse_during_import() -> None:
    """Stops a script with no `__main__` guard from starting an engine in each of its own children."""
    if _importing:
        raise RuntimeError(
            'importing it starts an engine; put the code that does so under `if __name__ == "__main__":`'
        )


def address_of(task: Task[..., Any]) -> dict[str, Any]:
    """Where a child finds the task. Raises BindingError if importing its module would not lead to it."""
    module_name, path = task.function.__module__, task.function.__qualname__
    module = sys.modules.get(module_name)
    found: list[Any] = []
    with contextlib.suppress(AttributeError):
        found = layers(functools.reduce(getattr, path.split("."), module))
    if task.function not in found:
        raise BindingError(f"a process cannot import it, because {module_name}.{path} is not this function")
    address = {"name": task.name, "module": module_name, "path": path, "depth": found.index(task.function)}
    address |= {"app": app_module, "django": django_connections.settings_module()}
    if module_name in ("__main__", _SCRIPT):
        script = getattr(module, "__file__", None)
        if script is None or not Path(script).is_file():
            raise BindingError(
                "a process cannot import it, because it is not defined in a file; move it to a module"
            )
        address |= {"script": script, "package": getattr(module, "__package__", None)}
    return address


def load_task(address: dict[str, Any]) -> Task[..., Any]:
    global _importing
    _importing = True
    try:
        if address["app"] is not None:
            importlib.import_module(address["app"])
        if address["django"] is not None:
            django_connections.set_up(address["django"])
        module = _load_script(address) if "script" in address else importlib.import_module(address["module"])
        found = layers(functools.reduce(getattr, address["path"].split("."), module))
        return Task(found[address["depth"]], name=address["name"], version="imported")
    except BaseException as error:
        cause = summary(error)
        if isinstance(error, AttributeError) and "script" in address:
            cause += '. It must be defined outside `if __name__ == "__main__":`'
        raise BindingError(f"a process could not import it from {address['module']}: {cause}") from None
    finally:
        _importing = False


def _load_script(address: dict[str, Any]) -> ModuleType:
    module = sys.modules["__main__"]
    if module.__name__ != _SCRIPT:
        before, module = module, ModuleType(_SCRIPT)
        module.__file__, module.__package__ = address["script"], address["package"]
        sys.modules["__main__"] = sys.modules[_SCRIPT] = module
        try:
            code = compile(Path(address["script"]).read_bytes(), address["script"], "exec")
            exec(code, vars(module))
        except BaseException:
            sys.modules["__main__"] = before
            raise
    return module
