import dataclasses
import enum
import json
import random
from collections import OrderedDict, namedtuple
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from types import MappingProxyType
from typing import Any
from uuid import UUID

import orjson
import pydantic
import pytest
from callboard.workflow.errors import EncodingError
from callboard.workflow.size_limits import Limits
from callboard.workflow.values.codec import decode, encode, encode_members, encode_object, error_text, parse
from pydantic import BaseModel, ConfigDict, Field, SecretStr, TypeAdapter

NAN = float("nan")


class Colour(enum.Enum):
    RED = "red"
    UNKNOWN = NAN


@dataclasses.dataclass
class Point:
    x: Any
    _hidden: int = 7


class Line(BaseModel):
    price: float | None = None
    count: int = 1
    extra: Any = None


class Discounted(Line):
    discount: int = 5


class Order(BaseModel):
    lines: list[Line]


class Aliased(BaseModel):
    order_id: int = Field(alias="orderId")


class WrittenDifferently(BaseModel):
    order_id: int = Field(0, serialization_alias="orderId")


class ReadDifferently(BaseModel):
    inner: list[WrittenDifferently] = Field(validation_alias="in", serialization_alias="out")


class Typed(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    at: datetime
    amount: Decimal
    tags: set[int]
    by_id: dict[int, str]

    @pydantic.computed_field
    def double(self) -> Decimal:
        return self.amount * 2


@pydantic.dataclasses.dataclass
class CheckedPoint:
    x: int = Field(alias="X")


class Login(BaseModel):
    password: SecretStr


def nested(levels, leaf=1):
    for _ in range(levels):
        leaf = [leaf]
    return leaf


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"a": [1, 2.5, None, True, "é\0"]}, '{"a":[1,2.5,null,true,"é\\u0000"]}'),
        ([2**64 - 1, -(2**63), 1.0], "[18446744073709551615,-9223372036854775808,1.0]"),
        ((1, (2,)), "[1,[2]]"),
        (namedtuple("Pair", "a b")(1, 2), "[1,2]"),
        ([OrderedDict(a=1), MappingProxyType({"b": 2})], '[{"a":1},{"b":2}]'),
        ({enum.StrEnum("Key", "k").k: Colour.RED}, '{"k":"red"}'),
        ([type("Metres", (float,), {})(1.5)], "[1.5]"),
        ([Point(Point(1))], '[{"x":{"x":1,"_hidden":7},"_hidden":7}]'),
        ([Decimal("1.10"), UUID(int=1)], '["1.10","00000000-0000-0000-0000-000000000001"]'),
        ([date(2026, 1, 2), timedelta(seconds=90)], '["2026-01-02","PT1M30S"]'),
        ([datetime(2026, 1, 2, tzinfo=timezone(timedelta(seconds=61)))], '["2026-01-02T00:00:00+00:01:01"]'),
        (Aliased(orderId=1), '{"orderId":1}'),
        (WrittenDifferently(), '{"order_id":0}'),
        (
            Line(extra=(1, datetime(2026, 1, 2, tzinfo=UTC))),
            '{"price":null,"count":1,"extra":[1,"2026-01-02T00:00:00Z"]}',
        ),
    ],
)
def test_supported_values_are_encoded_exactly(value, text):
    assert encode(value, "the result") == text


@pytest.mark.parametrize(
    "value",
    [
        Aliased(orderId=1),
        WrittenDifferently(order_id=4),
        ReadDifferently(**{"in": [WrittenDifferently(order_id=4)]}),
        Typed(at=datetime(2026, 1, 2, tzinfo=UTC), amount=Decimal("1.10"), tags={1, 2}, by_id={3: "x"}),
        CheckedPoint(X=3),
        Point(1, _hidden=9),
    ],
)
def test_models_validate_back_into_themselves(value):
    text = encode(value, "the result")
    assert TypeAdapter(type(value)).validate_json(text, by_alias=True, by_name=True) == value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (NAN, "JSON: nan is not a finite number"),
        ({"a": [None, float("-inf")]}, "at a[1]: -inf is not"),
        ({"a b": Point(NAN)}, "at ['a b'].x: nan"),
        ([Colour.UNKNOWN], "at [0]: nan"),
        ([Decimal("NaN")], "at [0]: Decimal('NaN')"),
        (Order(lines=[Line(), Line(price=NAN)]), "at lines[1].price: nan"),
        ({"l": Line(extra={"deep": NAN})}, "at l.extra.deep: nan"),
        (Line(count=2**70), "at count: 1180591620717411303424 does not fit in 64 bits"),
        ({"n": 2**64}, "at n: 18446744073709551616 does not fit"),
        ([-(2**63) - 1], "does not fit in 64 bits"),
        pytest.param([10**5000], "bits does not fit", id="unprintable integer"),
        ({"s": "a\ud800"}, "at s: the text has a lone surrogate"),
        ({"\ud800": 1}, "lone surrogate"),
        (Line(extra="\ud800"), "at extra: the text has a lone surrogate"),
        ({"m": {1: "x"}}, "at m: the key 1 is not a string"),
        (Line(extra={1: "a", "1": "b"}), "at extra: the key 1 is not a string"),
        (Line(extra=b"x"), "at extra: b'x' would be read back as 'x'"),
        ([{1}], "type set has no JSON form; use a list"),
        ([Point], "type type has no JSON form"),
        (iter([1]), "list_iterator"),
        (orjson.Fragment("1"), "type Fragment"),
        ({"f": orjson.Fragment("{oops")}, "at f: a value of type Fragment"),
        ({"f": orjson.Fragment('1,"admin":true')}, "at f: a value of type Fragment"),
        (Line(extra=orjson.Fragment("1")), "at extra: a value of type Fragment"),
        (Login(password="hunter2"), "at password"),
        (Order(lines=[Discounted()]), "at lines[0]: Discounted("),
        (Aliased.model_construct(orderId="x"), "Aliased would not validate again: orderId"),
    ],
)
def test_what_would_change_is_refused_with_its_path(value, message):
    with pytest.raises(EncodingError) as refusal:
        encode(value, "the result")
    assert str(refusal.value).startswith("the result ")
    assert message in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_a_cycle_is_named_and_a_shared_value_is_not_one():
    shared = [1]
    assert encode([shared, shared, ()], "it") == "[[1],[1],[]]"
    loop = {"items": []}
    loop["items"] += [loop, loop]
    with pytest.raises(EncodingError, match=r"contains itself at items\[0\]$"):
        encode(loop, "it")


@pytest.mark.parametrize("leaf", [1, Decimal(1), '\\"[[[\\'])
def test_depth_is_limited_exactly(leaf):
    assert encode(nested(100, leaf), "it").startswith("[" * 100)
    for levels in (101, 300, 5000):
        with pytest.raises(EncodingError, match=r"100 levels.*Limits\(value_depth="):
            encode(nested(levels, leaf), "it")
    assert encode(nested(101, leaf), "it", Limits(value_depth=101))


@pytest.mark.parametrize("kind", [list, tuple])
def test_size_is_limited_in_bytes(kind):
    assert encode(kind(["ééé"]), "it", Limits(value_bytes=10)) == '["ééé"]'
    with pytest.raises(EncodingError, match=r"is 11 bytes.*10 bytes.*Limits\(value_bytes="):
        encode(kind(["éééa"]), "it", Limits(value_bytes=10))


def test_objects_and_their_members():
    assert encode_object(None, "it") == "{}"
    assert encode_object(Aliased(orderId=1), "it") == '{"orderId":1}'
    assert encode_members(None, "it") == {}
    assert encode_members({"a": (1,), "é": None}, "it") == {"a": "[1]", "é": "null"}
    assert encode_members(Point(nested(100)), "it").keys() == {"x", "_hidden"}
    assert len(encode_members({"a": "123", "b": "123"}, "it", Limits(value_bytes=5))) == 2
    for encoder in (encode_object, encode_members):
        with pytest.raises(EncodingError, match=r"the context must be a JSON object.*not list"):
            encoder([], "the context")
        with pytest.raises(EncodingError, match=r"at a\[0\]: nan"):
            encoder({"a": [NAN]}, "the context")
        with pytest.raises(EncodingError, match="the key 1 is not a string"):
            encoder({1: 1}, "the context")
    with pytest.raises(EncodingError, match="at big, is 6 bytes"):
        encode_members({"big": "1234"}, "it", Limits(value_bytes=5))


@pytest.mark.parametrize(
    "text",
    [
        "[18446744073709551615, -9223372036854775808, 0.00000000000000000001, 1e-300, 0e-999]",
        '{"id": " 123456789012345678901234", "a:": {"a:": "\\u003a"}, "b": "\\\\u003a"}',
        '[{"a": 1}, {"a": 1}, "\\ud83d\\ude00", 100000000000000000000.0]',
        '["' + "[" * 500 + '"]',
        "[" * 100 + "]" * 100,
    ],
)
def test_parse_agrees_with_the_standard_library(text):
    assert parse(text, "it") == parse(text.encode(), "it") == json.loads(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"é": 1,\n "n": 18446744073709551616}', "line 2, column 7: the integer 18446744073709551616"),
        ("-9223372036854775809", "column 1: the integer"),
        ('{"é": 1, "é": 1}', "line 1, column 10: the key 'é' appears twice"),
        ('{"a": 1, "\\u0061": "\\u003a"}', "the key 'a' appears twice"),
        ("[1e999]", "line 1, column 2"),
        ("[1E-999]", "outside the range"),
        ("[1, NaN ]", "(found 'NaN')"),
        ("[NaN]", "not valid JSON at line 1, column 2"),
        ('["é",\n "é" x]', "line 2, column 6"),
        ('"\\ud800"', "surrogate"),
        ('"\ud800"', "not valid UTF-8"),
        (b'[\n"\xff"]', "line 2, column 2: it is not valid UTF-8"),
        (" ", "it is empty"),
        pytest.param("[" * 101 + "]" * 101, "column 101: it is nested too deeply", id="deep"),
        pytest.param("[" * 100_000 + "]" * 100_000, "Limits(value_depth=", id="very deep"),
    ],
)
def test_parse_refuses_what_it_cannot_read_exactly(text, message):
    with pytest.raises(EncodingError) as refusal:
        parse(text, "the body")
    assert str(refusal.value).startswith("the body ")
    assert message in str(refusal.value)


def test_parse_allows_for_an_envelope():
    assert parse("[" * 103 + "1" + "]" * 103, "it", extra_depth=3) == nested(103)


def test_the_quick_looks_agree_with_a_naive_reading():
    rng = random.Random(1)
    strings = [
        '"a"',
        '"\\u0061"',
        '":"',
        '"\\u003a"',
        '"\\\\"',
        '"\\""',
        '""',
        '"[{"',
        '" 99999999999999999999"',
    ]

    def write(depth):
        """The text, its depth, and whether it can be read exactly."""
        if rng.random() < 0.2 + depth / 6:
            leaf = rng.choice([*strings * 3, "1", "0.5", "null", "99999999999999999999"])
            return leaf, 0, not leaf.startswith("9")
        parts = [write(depth + 1) for _ in range(rng.randrange(4))]
        levels, exact = 1 + max((part[1] for part in parts), default=0), all(part[2] for part in parts)
        if rng.random() < 0.5:
            return f"[{','.join(part[0] for part in parts)}]", levels, exact
        keys = rng.choices(strings, k=len(parts))
        members = ", ".join(f"{key} :{part[0]}" for key, part in zip(keys, parts, strict=True))
        return f"{{{members}}}", levels, exact and len(set(map(json.loads, keys))) == len(keys)

    limits = Limits(value_depth=3)
    for text, levels, exact in (write(0) for _ in range(3000)):
        if exact and levels <= 3:
            assert decode(encode(parse(text, "it", limits), "it", limits)) == json.loads(text)
        else:
            with pytest.raises(EncodingError):
                parse(text, "it", limits)


def test_error_text_is_storable_and_keeps_both_ends():
    assert error_text("a\0b\ud800é") == "a\\x00b\\ud800é"
    cut = error_text("start" + "é" * 100_000 + "end")
    assert cut.startswith("start") and cut.endswith("end") and "[cut]" in cut
    assert 16_000 < len(cut.encode()) <= 16 * 1024
    assert error_text(cut) == cut
    assert error_text("abcdef", Limits(error_bytes=3)) == "abc"
