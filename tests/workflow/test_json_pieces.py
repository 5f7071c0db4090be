"""Text that is read or written in pieces gives what it would whole, errors included."""

import json
import sys
import tracemalloc
from contextvars import copy_context
from dataclasses import dataclass
from datetime import UTC, datetime
from unittest.mock import patch

import orjson
import pytest
from callboard.workflow import json_pieces as pieces
from callboard.workflow.errors import EncodingError
from callboard.workflow.values.codec import encode, parse
from hypothesis import given, settings
from hypothesis import strategies as st

texts = st.text(',:"\\[]{}é\n a', max_size=6)
values = st.recursive(
    st.none() | st.integers(-99, 99) | texts,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(texts, inner, max_size=5),
    max_leaves=25,
)
sizes = st.integers(1, 24)


def outcome(work, *values, size=None):
    def run():
        pieces.IN_PIECES.set(size is not None)
        try:
            return orjson.dumps(work(*values))
        except EncodingError as error:
            return str(error)

    with patch.multiple(pieces, PIECE_BYTES=size, PIECE_VALUES=size, _MEMBERS_AT_ONCE=3):
        return copy_context().run(run)


@settings(max_examples=200)
@given(values, st.sampled_from([None, 1]), sizes)
def test_a_value_is_read_and_written_as_it_would_be_whole(value, indent, size):
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    assert outcome(parse, text, "it", size=size) == orjson.dumps(value)
    assert outcome(encode, value, "it", size=size) == outcome(encode, value, "it")


@settings(max_examples=300)
@given(values, st.integers(0, 200), st.sampled_from(["", *',:"\\[]{}0']), st.booleans(), sizes)
def test_damaged_text_is_refused_exactly_when_it_would_be_whole(value, place, damage, replaces, size):
    text = json.dumps(value)
    place %= len(text)
    text = text[:place] + damage + text[place + replaces :]
    whole, cut = outcome(parse, text, "it"), outcome(parse, text, "it", size=size)
    assert cut == whole if isinstance(whole, bytes) else isinstance(cut, str)


@pytest.mark.parametrize(
    "text",
    [
        b'{"a":[1,2,3],\n"b":{"c":1,"d":[4,5],"e":6},\n"a":7}',
        b'[{"x":{"\\u0061":1,"b":[1,2,3,4],"a":2}}]',
        b"[1,2,3,\n4,5,6,\n123456789012345678901234567890]",
        b'["\xc3\xa9",1,2,"\xc3\xa9",3,4,5,oops ]',
        b'[1,2,3,4,5,6,"\xff"]',
        b"[1,2,3,4,5,6,]",
        b"[1,2,3,[,4],5,6]",
        b'{"a":1,"b":2,"c":3,}',
        b"[1,2,3],[4,5,6]",
        b"[1,2,3,[4,5,6]",
        b"[0," * 120 + b"0" + b"]" * 120,
    ],
)
def test_an_error_has_the_same_cause_and_place(text):
    def cause(**size):
        return outcome(parse, text, "it", **size).partition(" (found")[0]

    assert {cause(size=size) for size in range(1, 30)} == {cause()}


def test_no_piece_is_much_longer_than_asked(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 100)
    value, lengths = {"v": [{"a": ["x,y", n]} for n in range(500)]}, []
    read = pieces.read_in_pieces(
        orjson.dumps(value), lambda text, _: lengths.append(len(text)) or orjson.loads(text)
    )
    assert read == value and max(lengths) < 250


def test_long_text_that_is_refused_at_its_end_is_never_held_as_values():
    text = b"[" + b'{"a":1},' * 50_000 + b'{"a":1,"a":2}]'
    tracemalloc.start()
    try:
        assert "appears twice" in outcome(parse, text, "it", size=4096)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(text)  # As values it takes over 20 times.
    finally:
        tracemalloc.stop()


def test_records_are_written_as_orjson_writes_them(monkeypatch):
    @dataclass(slots=True)
    class Record:
        at: datetime
        parts: object

    monkeypatch.setattr(pieces, "PIECE_VALUES", 5)
    now = datetime.now(UTC)
    value = Record(now, {str(n): Record(now, (1, [2] * n)) for n in range(9)})
    assert pieces.write_in_pieces(value, None, orjson.OPT_UTC_Z) == orjson.dumps(
        value, None, orjson.OPT_UTC_Z
    )


def test_freeing_goes_deep_and_spares_what_is_still_in_use():
    kept, sizes = {"a": [1, 2]}, []

    class Witness:
        def __del__(self):
            sizes.append(len(sys._getframe(1).f_locals["stack"]))

    box = [{"v": [[0, Witness(), 0], kept]}]
    pieces.free_in_pieces(box)
    assert (box, kept, sizes) == ([], {"a": [1, 2]}, [4])
