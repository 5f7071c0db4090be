import json

import pytest
from callboard.workflow.definition.builder import Workflow
from callboard.workflow.definition.predicate import MISSING, PredicateError, follow
from callboard.workflow.definition.when import at
from callboard.workflow.errors import WorkflowError

CONTEXT = {
    "n": 1,
    "no": False,
    "nothing": None,
    "text": "hello",
    "order": {"total": 4.5, "flags": [True, {"k": 1}], "a.b": 2},
}


def holds(when, lenient=False):
    predicate = Workflow("w").step("s", "t", when=when).build().steps[0].when
    return predicate.holds(
        lambda name: json.dumps(CONTEXT[name]) if name in CONTEXT else None, lambda _: lenient
    )


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ({"path": "n", "value": 1.0}, True),
        ({"path": "n", "value": True}, False),
        ({"path": "no"}, True),
        ({"path": "nothing"}, False),
        ({"path": "absent.deeper"}, False),
        (at("no").eq(0), False),
        (at("no").ne(0), True),
        (at("nothing").ne(1), True),
        (at("order.flags").eq([True, {"k": 1.0}]), True),
        (at("order.flags").eq([True, {"k": True}]), False),
        (at("order.flags.1.k").gte(1), True),
        (at("order", "a.b").gt(2), False),
        (at("order", "flags", 0).gt(False), True),
        (at("order.total").lt(5), True),
        (at("text").lte("hell"), False),
        (at("text").contains("ell"), True),
        (at("order").contains("total"), True),
        (at("order.flags").contains(1), False),
        (at("order.flags").contains({"k": 1}), True),
        (at("n").is_in([True, "1"]), False),
        (at("n").is_in(range(3)), True),
        (at("n").eq(1) & at("n").eq(2), False),
        (at("n").eq(1) & at("no").exists() & ~at("n").eq(2), True),
        (at("n").eq(2) | at("n").eq(1), True),
        (at("n").eq(2) | ~at("n").eq(1), False),
        (at("absent").exists() & at("absent").gt(1), False),
    ],
)
def test_a_predicate_reads_the_context(when, expected):
    assert holds(when) is expected


def test_a_missing_path_is_absent_only_where_that_is_allowed():
    assert holds(at("order.totl").ne(1), lenient=True)
    assert not holds(at("order.totl").gt(1), lenient=True)
    with pytest.raises(PredicateError, match="'order' is an object with no 'totl'; did you mean 'total'"):
        holds(~at("order.totl").ne(1))
    with pytest.raises(PredicateError, match="the context has no 'absent'"):
        holds(at("absent").eq(1))


@pytest.mark.parametrize(
    "when",
    [at("text").gt(1), at("no").lt(1), at("nothing").lt(1), at("n").contains(1), at("text").contains(1)],
)
def test_mismatched_types_never_read_as_false(when):
    with pytest.raises(PredicateError, match="cannot apply"):
        holds(when, lenient=True)


@pytest.mark.parametrize(
    ("when", "message"),
    [
        ({}, "exactly one of"),
        ({"path": "a", "not": {"path": "b"}}, "exactly one of"),
        ({"all": []}, "when.all must be a list of at least one"),
        ({"any": [{"path": "a"}, {"not": {"path": ""}}]}, r"when.any\[1\].not.path must be names"),
        ({"all": ["a"]}, "must be an object"),
        ({"not": {"path": "a"}, "op": "eq"}, "go only with 'path'"),
        ({"path": "a", "vaule": 1}, "did you mean 'value'"),
        ({"path": "a", "op": "gtee", "value": 1}, "did you mean 'gte'"),
        ({"path": "a", "op": "exists", "value": 1}, "takes no value"),
        ({"path": "a", "op": "gt"}, "needs a value"),
        ({"path": "a", "value": None}, "cannot compare with null"),
        (at("a").is_in("abc"), "needs an array"),
        (at("a").gt([1]), "orders numbers"),
        (at("a", -1).exists(), "names and indexes"),
        (lambda context: True, "must be a dict or a test"),
    ],
)
def test_a_malformed_predicate_is_refused_when_declared(when, message):
    with pytest.raises(WorkflowError, match=f"step 's': .*{message}"):
        holds(when)


def test_pythons_and_is_refused_rather_than_misread():
    with pytest.raises(TypeError, match="combine tests with &"):
        _ = at("a").exists() and at("b").exists()


def test_follow_tells_null_from_missing():
    value = {"a": [None], "0": 1}
    assert follow(value, ("a", "0")) is None
    assert follow(value, ("0",)) == 1
    for path in (("a", "1"), ("a", "-1"), ("a", "²"), ("a", "9" * 5000), ("a", "0", "x"), ("b", "c")):
        assert follow(value, path) is MISSING
