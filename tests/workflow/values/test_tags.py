"""Any value comes back from its stored text and blobs, and from its public form, whatever it looks like."""

from functools import partial

import orjson
import pytest
from callboard import EncodingError, Limits
from callboard.actors.values.transfer import store_blocking
from callboard.workflow.blobs.names import blob_name, names_in
from callboard.workflow.values import tags
from callboard.workflow.values.codec import decode, encode, parse, shown_text
from callboard.workflow.values.loading import load
from hypothesis import given, settings
from hypothesis import strategies as st

WORDS = st.sampled_from(
    ["$callboard", "bytes", "large", "object", "codec", "value", "base64", "AA==", '{\t"']
)
LEAVES = (
    WORDS | st.integers(0, 9) | st.integers(0, 1500).map(lambda n: "é" * n) | st.integers(0, 900).map(bytes)
)
VALUES = st.recursive(LEAVES, lambda part: st.lists(part) | st.dictionaries(WORDS, part), max_leaves=40)


def put(blobs, data):
    blobs[name := blob_name("acme", data)] = data
    return name


def stored(value):
    return store_blocking(encode(value, "it", apart=True), partial(put, blobs := {})), blobs


@settings(max_examples=60, deadline=None)
@given(VALUES)
def test_a_value_comes_back_and_its_text_names_every_blob(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tags, "LARGE_BYTES", 500)
        text, blobs = stored(value)
        patch.setattr(tags, "LARGE_BYTES", 50)
        again = store_blocking(text, partial(put, more := dict(blobs)))
    assert load(again, lambda names: [more[name] for name in names]) == value
    assert load(text, lambda names: [blobs[name] for name in names]) == value
    assert set(names_in(text)) == blobs.keys()
    assert len(text) <= 500 + 100 * len(blobs)  # A reference lists the blobs beneath it.
    assert parse(shown_text(encode(value, "it")), "it") == value


def test_a_copy_of_a_reference_is_a_plain_object_as_in_text_stored_before_there_were_tags():
    text, _ = stored("x" * 20_000)
    copy = orjson.loads(text)
    assert load(orjson.dumps(copy).decode(), None) == decode(encode(copy, "it")) == copy
    with pytest.raises(EncodingError, match="is not a tag that can be given here"):
        parse(text, "the body")


def test_bytes_count_at_their_own_length_and_are_stored_raw():
    limits = Limits(value_bytes=100_000)
    assert len(encode(bytes(100_000), "it", limits, apart=True)) == 100_000
    with pytest.raises(EncodingError, match=r"100,001 bytes.*value_bytes"):
        encode(bytes(100_001), "it", limits, apart=True)
    with pytest.raises(EncodingError, match="inline_bytes"):
        encode(bytes(4_000_000), "the metadata")
    assert list(stored({"a": [b"\xff" * 20_000]})[1].values()) == [b"\xff" * 20_000]
