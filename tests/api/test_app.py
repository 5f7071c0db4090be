from __future__ import annotations

import dataclasses
import functools
import inspect
from datetime import timedelta

import pytest
from callboard.actors.worker import context
from callboard.app import App
from callboard.workflow.definition.task_spec import Declared, Limit, Parameter, TaskDeclaration
from callboard.workflow.errors import InvalidInput

from tests.actors.worker_rig import result

early = App()


@early.task
async def forward(order: DefinedLater, ctx: context.Context | None = None):
    return [type(order).__name__, ctx.attempt]


@dataclasses.dataclass
class DefinedLater:
    n: int


@pytest.fixture
def app():
    return App()


def test_a_task_is_still_its_function(app):
    @app.task
    def add(a: int, b: int = 1) -> int:
        """Adds."""
        return a + b

    assert (add(1, b=2), add.name, add.__doc__) == (3, "add", "Adds.")
    assert list(inspect.signature(add).parameters) == ["a", "b"]
    assert app.tasks == {"add": add}
    assert isinstance(add, Declared)
    assert add.declaration.options == (("retry_delay", 1),)


def test_the_declaration_holds_options_limits_and_parameters(app):
    limit = app.limit("api", concurrent=2, rate=(10, timedelta(minutes=1)), key="user")

    @app.task(name="mail.send", version=3, limits=[limit], retry_delay=0, timeout=timedelta(minutes=1))
    def send(user, *more, urgent=False): ...

    assert send.declaration == TaskDeclaration(
        name="mail.send",
        version="3",
        options=(("retry_delay", 0), ("timeout", 60)),
        limits=(Limit("api", 2, (10, 60), "user"),),
        parameters=(Parameter("user"), Parameter("urgent", required=False, positional=False)),
        takes_more_args=True,
        reads_everything=False,
    )


async def test_annotations_may_name_what_is_defined_later():
    assert forward.declaration.parameters == (Parameter("order", fields=("n",)),)
    assert forward.declaration.reads_everything
    assert await result(forward, args=[{"n": 1}]) == ["DefinedLater", 1]


async def test_annotations_may_name_a_local_class_or_a_context_imported_only_for_typing(app):
    @dataclasses.dataclass
    class Local:
        n: int

    @app.task(priority=1)
    async def handler(ctx: Context, value: Local):  # noqa: F821
        return [ctx.attempt, value.n]

    assert await result(handler, args=[{"n": 2}]) == [1, 2]


async def test_methods_partials_and_callable_objects_are_tasks_too(app):
    class Scaler:
        async def __call__(self, factor: int, box: DefinedLater):
            return factor * box.n

    box = {"n": 3}
    for name, function, args in [
        ("object", Scaler(), [2, box]),
        ("method", Scaler().__call__, [2, box]),
        ("partial", functools.partial(Scaler(), 2), [box]),
    ]:
        task = app.task(function, name=name)
        assert (task.executor, await result(task, args=args)) == ("async", 6)


def plain(user): ...


def generator():
    yield


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda app: [app.task(plain), app.task(plain)], "already has a task named 'plain'"),
        (lambda app: app.task("mail"), "use name="),
        (lambda app: app.task(lambda: None), "no name of its own"),
        (lambda app: app.task(generator), "is a generator"),
        (lambda app: app.task(retries=3), "retries"),
        (lambda app: app.task(plain, executor="fork"), "executor must be"),
        (lambda app: app.task(plain, executor="async"), "needs an `async def`"),
        (lambda app: app.task(lambda: None, name="f", executor="process"), "top level of a module"),
        (lambda app: app.task(plain, limits=["api"]), "list of app.limit"),
        (lambda app: app.task(plain, limits=[app.limit("a", concurrent=1, key="usr")]), r"'usr'.*\(user\)"),
        (lambda app: [app.limit("a", concurrent=1), app.limit("a", concurrent=2)], "declared twice"),
        (lambda app: app.limit("a"), "limits nothing"),
        (lambda app: app.limit("a", concurrent=0), "concurrent must be"),
        (lambda app: app.limit("a", concurrent=True), "concurrent must be"),
        (lambda app: app.limit("a", rate=10), "rate must be"),
        (lambda app: app.limit("a", rate=(1, 0)), "period"),
    ],
)
def test_a_bad_declaration_is_refused_with_its_cause(app, declare, cause):
    with pytest.raises(InvalidInput, match=cause):
        declare(app)


def test_the_same_limit_may_be_declared_twice(app):
    assert app.limit("a", rate=(1, 60)) is app.limit("a", rate=(1, timedelta(minutes=1)))
