"""Codecs and models with binary data give back what they were given, or are refused."""

import sys
from datetime import datetime
from enum import Enum, IntEnum, StrEnum
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
from callboard import App, Context, EncodingError, InvalidInput
from callboard.actors.values.transfer import store
from callboard.workflow.values.codec import encode
from callboard.workflow.values.custom_types import BY_NAME, BY_TYPE
from callboard.workflow.values.loading import load
from pydantic import BaseModel, RootModel, SecretStr, create_model

from tests.actors.worker_rig import attempt, result, working

RAW = b"\xff"


@pytest.fixture
def codec():
    before = [(table, table.copy()) for table in (BY_NAME, BY_TYPE)]
    yield lambda kind, **options: App().codec(kind, lambda _: 1, lambda _: kind(), **options)
    for table, content in before:
        table.clear()
        table.update(content)


def frame_in(module):
    return type("Frame", (), {"__module__": module})


def test_classes_of_one_name_need_codecs_of_two_names(codec):
    first, second = frame_in("one"), frame_in("two")
    codec(first)
    with pytest.raises(InvalidInput, match=r"for one\.Frame; give the one for two\.Frame .* name="):
        codec(second)
    with pytest.raises(InvalidInput, match="name="):
        codec(frame_in("__main__"))
    codec(second, name="two.Frame")
    assert list(map(type, load(encode([first(), second()], "it"), None))) == [first, second]


def test_a_file_that_is_both_run_and_imported_may_declare_its_codec_twice(codec, monkeypatch):
    for name in ("__run__", "imported"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__file__=__file__))
        codec(kind := frame_in(name))
    assert type(load(encode(kind(), "it"), None)) is kind


def test_an_enum_has_a_codec_at_every_depth_or_none(codec):
    for kind in (StrEnum("Colour", "RED"), IntEnum("Level", "LOW"), Enum("Rate", {"HALF": 0.5}, type=float)):
        with pytest.raises(InvalidInput, match="cannot have a codec"):
            codec(kind)
    plain = Enum("Plain", "ONE")
    App().codec(plain, lambda member: member.name, plain.__getitem__)
    assert load(encode({"a": [plain.ONE]}, "it"), None) == {"a": [plain.ONE]}


class Strict(BaseModel, strict=True):
    scan: bytes
    at: datetime
    size: tuple[int, int] = (1, 2)


class Keyed(BaseModel):
    scan: bytes
    names: dict[int, str]
    pages: dict[int, Strict]
    seen: set[int]
    path: Path


STRICT = Strict(scan=RAW, at=datetime(2020, 1, 1))
KEYED = Keyed(scan=RAW, names={1: "a"}, pages={2: STRICT}, seen={3}, path="a/b")


@pytest.mark.parametrize("model", [STRICT, KEYED, RootModel[list[bytes]]([RAW])])
async def test_a_model_with_binary_data_keeps_its_typed_fields(model):
    async def same(given: type(model)):
        return given == model

    assert await result(same, payload={"given": model}) is True


async def test_a_strict_model_with_binary_data_still_takes_no_text_for_a_number():
    async def take(given: Strict): ...

    outcome = await attempt(take, payload={"given": {"scan": RAW, "at": "2020-01-01", "size": ["1", 2]}})
    assert outcome.error.endswith('"1" would be changed to 1')


@pytest.mark.parametrize(
    ("annotation", "value"), [(Any, {1: "a"}), (Any, {1}), (Any, Path("a")), (SecretStr, "hunter2")]
)
def test_a_model_with_binary_data_that_would_come_back_changed_is_refused(annotation, value):
    model = create_model("Model", scan=bytes, other=annotation)(scan=RAW, other=value)
    with pytest.raises(EncodingError, match="at other: ") as refusal:
        encode(model, "it")
    assert "hunter2" not in str(refusal.value)


async def by_locals(ctx: Context):
    return len(locals()["ctx"].payload["text"])


async def by_vars(ctx: Context):
    return len("{ctx.payload[text]}".format(**vars()))


async def by_eval(ctx: Context):
    return eval("len(ctx.payload['text'])")


@pytest.mark.parametrize("handler", [by_locals, by_vars, by_eval])
async def test_a_handler_may_reach_its_context_without_naming_it(handler):
    async with working(handler) as rig:
        delivery = rig.delivery()
        delivery.payload = await store(encode({"text": "x" * 20_000}, "it", apart=True), rig, "acme")
        rig.worker.deliver([delivery])
        assert (await rig.outcome(delivery.job_id)).result == "20000"
