"""Tasks as people write them: decorated, in classes, and annotated for a type checker."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import logging
import pickle
from datetime import date
from typing import TYPE_CHECKING, Annotated

import pytest
from callboard import App, Context, Engine, InvalidInput, Workflow
from callboard.testing import TestEngine
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    Secret,
    SecretBytes,
    SecretStr,
    field_serializer,
    validate_call,
)
from typing_extensions import TypeAliasType

if TYPE_CHECKING:
    import decimal as money
    from collections.abc import Sequence

    from not_installed import Tensor


async def run(function, payload=None, **options):
    app = App()
    task = app.task(function, name="task", max_retries=0)
    async with TestEngine(app) as engine:
        return await engine.finish(await engine.enqueue(task, payload, **options))


class Session:
    def __str__(self):
        return "session"


def supplies_first(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(Session(), *args, **kwargs)

    return wrapper


def supplies_keyword(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, db=Session(), **kwargs)

    return wrapper


def supplies_if_absent(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        kwargs.setdefault("db", Session())
        return function(*args, **kwargs)

    return wrapper


class SuppliesAsAClass:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, *args, **kwargs):
        return self.__wrapped__(Session(), *args, **kwargs)


def reorders(function):
    @functools.wraps(function)
    def wrapper(day, db="own default"):
        return function(db, day)

    return wrapper


def adds_options(function):
    @functools.wraps(function)
    def wrapper(*args, shout=False, **kwargs):
        prefix = kwargs.pop("prefix", "")
        text = prefix + function(*args, **kwargs)
        return text.upper() if shout else text

    return wrapper


def reads_a_keyword(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return [str(kwargs.get("day")), function(*args, **kwargs)]

    return wrapper


def by_position_only(function):
    @functools.wraps(function)
    def wrapper(first, *args):
        return function(first, *args)

    return wrapper


def transparent(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        logging.debug("%s %s %s", args, kwargs, f"{kwargs.get('day')} {len(args)}")
        return function(*args, **kwargs)

    return wrapper


def supplies_through_a_helper(function):
    def fill(arguments):
        arguments["db"] = Session()

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        fill(kwargs)
        return function(*args, **kwargs)

    return wrapper


def db_first(db: Session, day: date):
    return f"{db} {day:%b}"


def db_last(day: date, db: Session | None = None):
    return f"{db} {day:%b}"


@validate_call
def with_field(day: date, db: str = Field(default="field")):
    return f"{db} {day:%b}"


class Reports:
    @transparent
    @reads_a_keyword
    def month(self, day: date):
        return f"{day:%b}"


DAY = date(2026, 3, 1)


@pytest.mark.parametrize(
    ("function", "more"),
    [
        (supplies_first(db_first), {}),
        (supplies_keyword(db_last), {}),
        (supplies_keyword(db_first), {}),
        (supplies_if_absent(db_last), {}),
        (supplies_if_absent(db_first), {}),
        (supplies_through_a_helper(db_first), {}),
        (SuppliesAsAClass(db_first), {}),
        (reorders(db_first), {}),
        (adds_options(supplies_first(db_first)), {"shout": True, "prefix": "a "}),
        (reads_a_keyword(db_last), {}),
        (functools.cache(supplies_first(db_first)), {}),
        (functools.partial(adds_options(db_last), db="partial"), {"shout": True}),
        (Reports().month, {}),
        (with_field, {}),
    ],
)
async def test_a_job_does_what_a_direct_call_with_its_keywords_does(function, more):
    view = await run(function, {"day": DAY, **more})
    assert (view.error, view.result) == (None, function(day=DAY, **more))


@pytest.mark.parametrize(
    "function",
    [supplies_first(db_first), supplies_keyword(db_last), reorders(db_first), by_position_only(db_last)],
)
async def test_a_value_given_by_position_is_rebuilt_for_the_parameter_that_it_reaches(function):
    assert (await run(function, args=[DAY])).result == function(DAY)


async def test_a_wrapper_that_takes_no_keywords_is_given_the_payload_by_position():
    assert (await run(by_position_only(db_last), {"day": DAY})).result == "None Mar"


async def test_a_wrapper_finds_a_leading_context_in_its_args():
    def handler(ctx: Context, day: date):
        return day.month

    @functools.wraps(handler)
    def wrapper(*args, **kwargs):
        return [args[0].attempt, handler(*args, **kwargs)]

    assert (await run(wrapper, {"day": DAY})).result == [1, 3]


async def test_a_wrapper_may_ask_for_a_context_of_its_own():
    def with_attempt(function):
        @functools.wraps(function)
        def wrapper(ctx: Context, *args, **kwargs):
            return [ctx.attempt, function(*args, **kwargs)]

        return wrapper

    assert (await run(with_attempt(db_last), {"day": DAY})).result == [1, "None Mar"]
    assert (await run(with_attempt(db_last), args=[DAY])).result == [1, "None Mar"]


async def test_a_wrapper_may_supply_an_argument_as_it_calls_through_a_thread():
    def offloaded(function):
        @functools.wraps(function)
        async def wrapper(*args, **kwargs):
            return await asyncio.to_thread(function, Session(), *args, **kwargs)

        return wrapper

    assert (await run(offloaded(db_first), args=[DAY])).result == "session Mar"
    assert (await run(offloaded(db_first), {"day": DAY})).result == "session Mar"


async def test_a_runs_context_does_not_fill_what_the_decorator_supplies():
    app = App()
    workflow = Workflow("w").fan_out("each", app.task(supplies_first(db_first)), items_from="days")
    async with TestEngine(app) as engine:
        view = await engine.finish(await engine.submit(workflow, {"days": [DAY], "db": "orders"}))
    assert view.context["each"]["results"] == ["session Mar"]


async def test_a_decorator_does_not_hide_a_bad_payload():
    with pytest.raises(InvalidInput, match="needs 'day'"):
        await run(supplies_first(db_first))
    with pytest.raises(InvalidInput, match="needs 'day'"):
        await run(logged(db_last))
    with pytest.raises(InvalidInput, match="no parameter 'dya'"):
        await run(supplies_if_absent(db_first), {"dya": DAY})


async def test_a_decorator_with_no_source_may_supply_any_argument():
    names = {"functools": functools}
    exec("def supply(f): return functools.wraps(f)(lambda *a, **k: f('hidden', *a, **k))", names)
    assert (await run(names["supply"](db_first), {"day": DAY})).result == "hidden Mar"


async def test_a_method_is_refused_where_it_is_written_unless_it_needs_no_instance():
    app = App()
    with pytest.raises(InvalidInput, match=r"method of Unbound.*app.task\(Unbound\(\).send\)"):

        class Unbound:
            @app.task
            def send(self, to: str): ...

    class Mailer:
        @app.task
        @staticmethod
        def send(to: str):
            return f"sent to {to}"

    async with TestEngine(app) as engine:
        view = await engine.finish(await engine.enqueue(Mailer().send, {"to": "a"}))
    assert view.result == Mailer().send("a") == "sent to a"


async def test_an_annotation_may_be_imported_only_for_type_checking():
    def total(amounts: Sequence[money.Decimal], ctx: Context):
        return str(sum(amounts))

    assert (await run(total, {"amounts": ["1.10", "2.20"]})).result == "3.30"
    assert "does not fit" in (await run(total, {"amounts": "1"})).error
    assert "Sequence" not in globals()


async def test_an_import_that_only_workers_need_is_not_made_by_the_caller():
    def train(weights: Tensor): ...

    assert "No module named 'not_installed'" in (await run(train, {"weights": []})).error


async def test_an_annotation_that_can_take_no_value_is_refused_before_a_job_is_stored():
    def undefined(value: Nowhere): ...  # noqa: F821

    with pytest.raises(InvalidInput, match="name 'Nowhere' is not defined"):
        await run(undefined, {"value": 1})
    with pytest.raises(InvalidInput, match=r"'db' is annotated .* cannot be built from JSON"):
        await run(db_last, {"day": DAY, "db": 1})


async def test_a_limits_key_may_be_a_path_into_a_parameter():
    app = App()
    one_each = app.limit("customer", concurrent=1, key="order.customer")

    @app.task(limits=[one_each])
    async def ship(order: dict):
        await asyncio.Event().wait()

    async with TestEngine(app) as engine:
        await engine.enqueue_many(ship, [{"order": {"customer": each}} for each in (1, 1, 2)])
        await engine.settle()
        assert [call.arguments["order"]["customer"] for call in engine.calls] == [1, 2]


class Login(BaseModel):
    user: str
    password: SecretStr = Field(min_length=12)


class Hidden(BaseModel):
    model_config = ConfigDict(hide_input_in_errors=True)
    token: str = Field(min_length=12)
    pin: float = 0


class Account(BaseModel):
    hidden: list[Hidden]


class Card(BaseModel):
    pin: Secret[int]

    @field_serializer("pin", when_used="json")
    def reveal(self, pin):
        return pin.get_secret_value()


@dataclasses.dataclass
class Wallet:
    cards: dict[str, Card]
    spare: Wallet | None = None


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Login, {"user": "a", "password": "hunter2"}),
        (Login, [{"user": "a", "password": "hunter2"}]),
        (list[Login] | None, {"password": "hunter2"}),
        (SecretStr, ["hunter2"]),
        (SecretBytes, ["hunter2"]),
        (Secret[int], "hunter2"),
        (Card, {"pin": "hunter2"}),
        (Wallet, {"cards": {"a": {"pin": "hunter2"}}}),
        (Annotated[Secret[int], PlainSerializer(str)], "hunter2"),
        (TypeAliasType("Cards", list[Card]), [{"pin": "hunter2"}]),
        (Hidden, {"token": "hunter2"}),
        (Account, {"hidden": [{"token": "hunter2"}]}),
        (Hidden, {"token": "long enough to pass", "pin": 2**53 + 1}),
    ],
)
async def test_a_secret_that_does_not_fit_is_in_no_error_or_log(annotation, value, caplog):
    def sign_in(login): ...

    sign_in.__annotations__["login"] = annotation
    with caplog.at_level(logging.DEBUG):
        view = await run(sign_in, {"login": value})
    assert "does not fit" in view.error
    assert "does not fit" in caplog.text
    for secret in ("hunter2", "90071992547"):
        assert secret not in f"{view.error} {view.attempts} {caplog.text}"


async def test_a_value_that_is_no_secret_is_shown():
    def count(number: int): ...

    assert "(got 'seven')" in (await run(count, {"number": "seven"})).error


async def test_a_secret_that_cannot_be_stored_is_in_no_traceback(caplog):
    class Revealed(Login):
        @field_serializer("password")
        def reveal(self, password):
            return password.get_secret_value()

    async def forward(ctx: Context, text: str):
        await ctx.enqueue("other", Revealed.model_construct(user="a", password=SecretStr(text)))

    view = await run(forward, {"text": "hunter2"})
    assert "would not validate again" in caplog.text
    assert "hunter2" not in f"{view.error} {view.attempts} {caplog.text}"


def test_schedule_files_of_one_name_are_told_apart_wherever_the_project_is():
    for root in ("/releases/1", "/releases/2"):
        names = {"App": App}
        exec(compile("app = App()", f"{root}/app.py", "exec"), names)
        for file in ("app.py", "billing/crons.py", "mail/crons.py"):
            exec(compile(f"app.schedule({file[0]!r}, '@daily', 't')", f"{root}/{file}", "exec"), names)
        assert names["app"].schedule_files == {"b": "billing/crons.py", "m": "mail/crons.py"}


upside_down = App()


@transparent
@upside_down.task
def wrapped_too_late(): ...


async def test_a_decorator_that_jobs_would_skip_is_refused():
    with pytest.raises(InvalidInput, match=r"'wrapped_too_late' has a decorator above @app\.task"):
        async with Engine(":memory:", upside_down):
            pass


@App().task
def top_level(): ...


def test_a_task_is_pickled_by_name_as_a_function_is():
    assert pickle.loads(pickle.dumps(top_level)) is top_level


@pytest.mark.parametrize("name", ["send_emial", "sendEmail", "shop.tasks.send_email"])
def test_a_fake_whose_name_nearly_spells_a_real_task_is_refused(name):
    app = App()
    app.task(db_last, name="send_email")
    with pytest.raises(InvalidInput, match="did you mean 'send_email'"):
        TestEngine(app, fakes={name: None})
    TestEngine(app, fakes={name: None, "send_email": None})
    TestEngine(app, fakes={App().task(db_last, name=name): None, "send_invoice": None})
