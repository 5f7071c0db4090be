import pytest
from callboard import InvalidInput, Limits
from callboard.workflow.values.codec import error_text


@pytest.mark.parametrize("value", ["4MB", None, True, 0, -1, 1.5, float("inf"), float("nan"), 2**63])
def test_a_limit_that_is_no_count_is_refused_by_name(value):
    with pytest.raises(InvalidInput, match="value_bytes must be a whole number from 1"):
        Limits(value_bytes=value)


def test_a_whole_float_is_that_count():
    assert 9_990 < len(error_text("x" * 50_000, Limits(error_bytes=1e4))) <= 10_000


def test_children_and_edges_can_be_forbidden():
    assert Limits(nesting=0, edges=0).nesting == 0
