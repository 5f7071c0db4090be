import dataclasses
import enum
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal
from uuid import UUID

import pytest
from callboard.actors.worker.context import Context
from pydantic import BaseModel, Field, field_validator, model_validator

from tests.actors.worker_rig import attempt, result, working

NOON = datetime(2026, 1, 2, 12, tzinfo=UTC)


class Order(BaseModel):
    order_id: int = Field(alias="orderId")
    total: float = 0


@dataclasses.dataclass
class Point:
    x: float
    at: date


class Level(enum.IntEnum):
    LOW = 1


class Tidied(BaseModel):
    count: int
    at: datetime
    pair: tuple[int, int] = (0, 0)

    @model_validator(mode="before")
    @classmethod
    def tidy(cls, data):
        return data


class Rounded(BaseModel):
    tags: set[str]
    price: float

    @field_validator("price")
    @classmethod
    def to_tens(cls, price):
        return round(price, -1)


async def given(annotation, value, source):
    seen = []

    async def take(value: annotation):
        seen.append(value)

    fields = {"args": [value]} if source == "args" else {source: {"value": value}}
    return await attempt(take, **fields), seen


@pytest.mark.parametrize("source", ["payload", "context"])
@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (int, 2**53 + 1, 2**53 + 1),
        (float, 1, 1.0),
        (float, 2**60, float(2**60)),
        (Any, [None], [None]),
        (int | None, None, None),
        (tuple[int, str], [1, "a"], (1, "a")),
        (set[int], [1, 2], {1, 2}),
        (dict[int, str], {"1": "a"}, {1: "a"}),
        (datetime, "2026-01-02T12:00:00Z", NOON),
        (UUID, str(UUID(int=5)), UUID(int=5)),
        (Decimal, "1.10", Decimal("1.10")),
        (Level, 1, Level.LOW),
        (Order, {"orderId": 1}, Order(orderId=1)),
        (list[Order], [{"order_id": 1}], [Order(orderId=1)]),
        (Point, {"x": 1, "at": "2026-01-02"}, Point(1.0, NOON.date())),
        (Tidied, {"count": 1, "at": NOON, "pair": [1, 2]}, Tidied(count=1, at=NOON, pair=(1, 2))),
        (Rounded, {"tags": ["a"], "price": 12}, Rounded(tags={"a"}, price=10)),
    ],
)
async def test_a_value_is_rebuilt_as_annotated(annotation, value, expected, source):
    outcome, seen = await given(annotation, value, source)
    assert seen == [expected], outcome.error
    assert type(seen[0]) is type(expected)


@pytest.mark.parametrize("source", ["payload", "context", "args"])
@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (int, "1"),
        (int, 1.5),
        (int, True),
        (int, None),
        (str, 1),
        (bool, 1),
        (float, True),
        (float, 2**53 + 1),
        (dict, []),
        (list[int], [1, "2"]),
        (Literal[1, 2], True),
        (Literal[True], 1),
        (Level, True),
        (set[int], [1, 1]),
        (dict[int, str], {"1": "a", "01": "b"}),
        (datetime, "2026"),
        (datetime, 1767355200),
        (datetime, "2026-01-02T12:00:00.123456789Z"),
        (Annotated[int, Field(gt=0)], 0),
        (Order, {"orderId": "1"}),
        (Order, {"orderId": 1, "total": 2**53 + 1}),
        (Point, {"x": 2**53 + 1, "at": "2026-01-02"}),
        (Tidied, {"count": "1", "at": NOON}),
        (Tidied, {"count": 1, "at": NOON, "pair": [True, 2]}),
    ],
)
async def test_a_value_that_would_be_changed_is_refused(annotation, value, source):
    outcome, seen = await given(annotation, value, source)
    assert (outcome.ending, seen) == ("refused", [])
    assert "parameter 'value'" in outcome.error
    assert source in outcome.error


async def test_parameters_are_filled_in_order_of_precedence():
    async def handler(a, ctx: Context, b, /, c, d, e="default", *, f, g="default"):
        return [a, ctx.job_id, b, c, d, e, f, g]

    payload = dict.fromkeys("abcf", "payload")
    context = dict.fromkeys("abcdf", "context")
    assert await result(handler, leading="leading", args=["args"], payload=payload, context=context) == [
        *("leading", "job-1", "args", "payload", "context", "default", "payload", "default")
    ]


async def test_null_is_a_value_and_not_a_gap():
    async def handler(a=1, b=1, c=1):
        return [a, b, c]

    assert await result(handler, leading=None, payload={"b": None}, context={"b": 2, "c": None}) == [None] * 3


async def test_star_parameters_take_the_rest_and_are_validated():
    async def handler(a, *rest: int, b, **others: int):
        return [a, rest, b, others]

    async with working(handler) as rig:
        fields = {"leading": 0, "args": [1, 2], "payload": {"a": 9, "b": 3, "c": 4}, "context": {"d": 5}}
        assert await rig.result(**fields) == [0, [1, 2], 3, {"c": 4}]
        assert "'rest', taken from args[1]" in (await rig.attempt(args=[0, "x"])).error
        assert "'c' in the payload" in (await rig.attempt(args=[0], payload={"b": 1, "c": "x"})).error


async def test_a_leading_value_with_no_place_is_not_given():
    async def handler(ctx: Context, *, item=None):
        return item

    assert await result(handler, leading=1) is None


async def test_too_many_args_are_refused():
    async def handler(a, b): ...

    outcome = await attempt(handler, leading=0, args=[1, 2])
    assert outcome.ending == "refused"
    assert "args has 2 values, but the handler takes 1 by position after the leading value" in outcome.error


async def test_a_missing_value_is_named_with_where_it_was_sought():
    async def charge(order_id): ...

    outcome = await attempt(charge, step="pay", payload={"orderid": 1}, context={"x": 1})
    assert outcome.ending == "refused"
    assert outcome.error == (
        "step 'pay' (task 'charge'): parameter 'order_id' has no value: it is not in the payload or the "
        "context, and has no default (the payload has 'orderid')"
    )


async def test_a_context_parameter_without_its_annotation_is_told_what_it_lacks():
    async def handler(ctx): ...

    assert "`ctx: callboard.Context`" in (await attempt(handler)).error


async def test_an_annotation_that_cannot_be_used_matters_only_when_given_a_value():
    class Connection: ...

    async def handler(link: Connection = None, other: "Missing" = None): ...  # noqa: F821

    async with working(handler) as rig:
        assert await rig.result() is None
        assert "cannot be built from JSON" in (await rig.attempt(payload={"link": 1})).error
        assert "name 'Missing' is not defined" in (await rig.attempt(payload={"other": 1})).error


async def test_each_reader_has_its_own_copy():
    async def handler(items, shared, ctx: Context):
        items.append(1)
        shared.append(1)
        return [items, shared, ctx.payload["items"], ctx.context["shared"]]

    async with working(handler) as rig:
        for _ in range(2):
            assert await rig.result(payload={"items": []}, context={"shared": []}) == [[1], [1], [], []]


async def test_only_what_is_asked_for_is_decoded():
    async def handler(a, ctx: Context):
        return [a, ctx.context["a"], sorted(ctx.context), "broken" in ctx.context]

    async with working(handler) as rig:
        delivery = rig.delivery()
        delivery.context = {"a": "1", "broken": "{not json"}
        rig.worker.deliver([delivery])
        assert (await rig.outcome(delivery.job_id)).result == '[1,1,["a","broken"],true]'
