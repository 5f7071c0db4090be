import pytest
from callboard import InvalidInput, Limits, Workflow
from callboard.workflow.size_limits import MIB


@pytest.mark.parametrize(
    ("given", "inline"),
    [
        ({}, 4),
        ({"value_bytes": 1}, 1),
        ({"value_bytes": 16}, 16),
        ({"value_bytes": 256}, 64),
        ({"value_bytes": 16, "inline_bytes": 4}, 4),
        ({"inline_bytes": 100}, 100),
    ],
)
def test_inline_bytes_follows_a_value_bytes_that_is_given_alone(given, inline):
    assert Limits(**{name: size * MIB for name, size in given.items()}).inline_bytes == inline * MIB


def test_raising_value_bytes_makes_room_in_a_definition():
    payload = {"text": "x" * 6_000_000}
    Workflow("w", limits=Limits(value_bytes=16 * MIB)).step("s", "t", payload=payload)
    with pytest.raises(InvalidInput, match="inline_bytes"):
        Workflow("w").step("s", "t", payload=payload)
