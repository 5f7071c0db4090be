import dataclasses
import json
from contextvars import copy_context

import pytest
from callboard.workflow.definition.builder import Workflow
from callboard.workflow.definition.canvas import Step
from callboard.workflow.definition.when import at
from callboard.workflow.errors import WorkflowError
from callboard.workflow.formats.parse import WireWorkflow, from_graph, from_json, from_wire
from callboard.workflow.json_pieces import IN_PIECES
from callboard.workflow.size_limits import Limits


def everything():
    child = Workflow("child", 3, 9.5, context={"k": [None]}, metadata={"m": 1}).step("x", "t", compensate="u")
    options = {"queue": "io", "priority": -1, "timeout": 0.5, "max_retries": 0, "retry_delay": 2.0}
    return (
        Workflow("é", 2, 60, context={"seed": 1.0}, metadata={"app": "shop"})
        .step("v1.0", "t", args=[None, 1e16], payload={"x": None}, metadata={"y": 1}, **options)
        .step("b", "t", retry_max_delay=5, backoff="linear", jitter=0, cache=1, on_failure="continue")
        .step("c", "t", cache=True, compensate="undo", compensate_failed=True, after="b", condition="always")
        .fan_out("each", "t", after="v1.0", item_key="row", max_items=5, max_parallel=2, tolerate=1)
        .fan_out("children", child, items_from="seed.0", payload={"z": 1})
        .fan_in(
            "sum", "t", after="each", when=at("v1.0", "n").eq(False) | ~(at("x").is_in([]) & at("y").exists())
        )
        .gate("bare")
        .gate("ok", timeout=5, on_timeout="approve", message="")
        .sleep("nap", 0)
        .sub_workflow("sub", child, payload={"q": 1})
        .chord([Step("m", "t")], Step("callback", "t"))
        .chord([], Step("alone", "t"))
    )


def behaviour(definition):
    """Every field that the engine reads, children included."""
    steps = [
        {
            **{field.name: repr(getattr(step, field.name)) for field in dataclasses.fields(step)},
            "child": step.child and behaviour(step.child),
        }
        for step in definition.steps
    ]
    names = (
        "name",
        "version",
        "timeout",
        "order",
        "context",
        "metadata",
        "strict_paths",
        "can_undo",
        "digest",
    )
    return steps, [getattr(definition, name) for name in names]


def one(**step):
    return {"name": "w", "steps": [{"name": "s", "task_name": "t", **step}]}


def nest(levels, inner):
    for _ in range(levels):
        inner = {"name": "w", "steps": [{"name": "sub", "workflow": inner}]}
    return inner


def test_the_wire_form_says_all_that_the_builder_can():
    built = everything().build()
    wire = built.to_wire()
    for read in (Workflow.from_json(built.to_json()), from_wire(wire), from_wire(WireWorkflow(**wire))):
        assert behaviour(read) == behaviour(built)
        assert read.to_json() == built.to_json()
    assert behaviour(from_graph(built.graph_text)) == behaviour(
        dataclasses.replace(built, context={}, metadata="{}")
    )


def test_a_repeated_graph_keeps_its_digest_and_takes_each_context():
    first, second, third = (
        from_wire({**one(), **own}) for own in ({"context": {"n": 1}}, {"metadata": {"m": 2}}, {})
    )
    assert first.digest == second.digest == third.digest
    assert [(each.context, each.metadata) for each in (first, second, third)] == [
        ({"n": "1"}, "{}"),
        ({}, '{"m":2}'),
        ({}, "{}"),
    ]
    payloads = [from_wire(one(payload={"n": n})).steps[0].payload for n in (1, True, 1.0)]
    assert payloads == ['{"n":1}', '{"n":true}', '{"n":1.0}']
    assert from_wire(one(payload={"n": "long"}))
    with pytest.raises(WorkflowError, match="value_bytes"):
        from_wire(one(payload={"n": "long"}), Limits(value_bytes=5))


def test_nulls_mean_absent():
    nulls = dict.fromkeys(("payload", "depends_on", "config", "queue", "fan_out", "workflow", "on_failure"))
    when = {"path": "x", "op": None, "value": None, "all": None, "any": None, "not": None}
    given = {**one(**nulls, when=when, on_success="continue"), "context": None, "timeout_secs": None}
    assert from_wire(given).digest == from_wire(one(when={"path": "x", "op": "exists"})).digest


def test_both_spellings_of_timeout_are_one():
    assert (
        len({from_wire({**one(config={key: 5}), key: 9}).digest for key in ("timeout", "timeout_secs")}) == 1
    )


def test_a_plain_config_has_no_jitter_unless_it_names_one():
    plain = from_wire(one(config={"max_retries": 1, "jitter_factor": None}))
    assert not plain.strict_paths
    assert (
        plain.steps[0].options
        == from_graph(plain.graph_text).steps[0].options
        == (("jitter", 0), ("max_retries", 1))
    )
    assert from_wire(one(queue="io")).steps[0].options == (("queue", "io"),)
    assert from_wire({**one(config={"priority": 1}), "strict_paths": True}).steps[0].options == (
        ("priority", 1),
    )


def test_a_plain_sub_workflow_step_may_carry_what_has_no_effect():
    bare = from_wire(one(task_name=None, workflow=one()))
    for extra in ({"task_name": ""}, {"task_name": "t", "queue": "io", "config": {"max_retries": 1}}):
        assert from_wire(one(workflow=one(), **extra)).digest == bare.digest


def test_a_child_follows_its_parents_strictness_unless_it_says():
    for inner, expected in ((one(), True), ({**one(), "strict_paths": False}, False)):
        read = from_wire({**nest(1, inner), "strict_paths": True})
        assert from_graph(read.graph_text).steps[0].child.strict_paths is expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "the workflow must be an object, not []"),
        ({"name": "w"}, "the workflow: the key 'steps' is missing"),
        ({"name": "w", "step": []}, "unknown key 'step'; did you mean 'steps'?"),
        ({"name": "w", "steps": []}, "has no steps"),
        ({"name": "w", "steps": [{"task_name": "t"}]}, "the key 'name' is missing in steps[0]"),
        ({"name": "w", "steps": ["s"]}, "steps[0] must be an object, not 's'"),
        ({"name": "w", "steps": one()["steps"] * 2}, "step 's': another step already has this name"),
        ({**one(), "context": []}, "context must be an object"),
        ({**one(), "context": {"x": float("nan")}}, "context cannot be stored as JSON at x"),
        ({**one(), "timeout_secs": 2_592_001}, "timeout must be"),
        ({**one(), 1: 2}, "the workflow has a key that is not a string, 1"),
        (one(depend_on=[]), "step 's': unknown key 'depend_on'; did you mean 'depends_on'?"),
        (one(after=[]), "did you mean 'depends_on'?"),
        (one(max_retries=1), "did you mean 'config.max_retries'?"),
        (
            one(config={"retry_delay": 1}),
            "unknown key 'retry_delay' in config; did you mean 'retry_delay_secs'?",
        ),
        (one(config={"max_retries": 1.5}), "step 's': config.max_retries must be an integer, not 1.5"),
        (one(config={"retry_delay_secs": -1}), "step 's': config.retry_delay_secs must be from 0"),
        (one(config={"timeout": True}), "config.timeout must be a number, not True"),
        (one(config={"timeout": 1, "timeout_secs": 2}), "step 's': timeout_secs and timeout mean the same"),
        (one(queue="a b"), "queue must not contain whitespace"),
        (one(on_failure="skipp"), "step 's': on_failure cannot be 'skipp'; did you mean 'skip'?"),
        (one(depends_on=[1]), "step 's': depends_on[0] must be a string, not 1"),
        (one(depends_on=1), "depends_on must be a string, or an array, not 1"),
        (one(cache="yes"), "cache must be true or false, or a number, not 'yes'"),
        (one(payload={1: 2}), "step 's': payload has a key that is not a string, 1"),
        (one(when={"all": [{"not": {"pth": "x"}}]}), "'pth' in when.all[0].not; did you mean 'path'?"),
        (one(when={"any": []}), "when.any must be a list of at least one"),
        (one(task_name=""), "it needs one of task_name"),
        (one(gate={}), "a gate takes no task_name"),
        (one(gate={}, sleep_secs=1), "both gate and sleep_secs"),
        (one(fan_out={"path": "x"}, workflow=one()), "a fan-out of a workflow takes no task_name"),
        (one(fan_out={"path": "x", "max_items": 0}), "fan_out.max_items must be"),
        (one(fan_out={"path": "x"}, cache=True), "a fan-out takes no cache"),
        (one(workflow=one(), compensate="u"), "a sub-workflow takes no compensate"),
        (one(gathers=["s"]), "it gathers step 's', which is not an ancestor"),
        (nest(1, one(depends_on="x")), "in the workflow of step 'sub': step 's': it depends on 'x'"),
        (nest(1, one(paylod={})), "in the workflow of step 'sub': step 's': unknown key 'paylod'"),
        (nest(33, one()), "Limits(nesting="),
        ({"name": "w", "steps": [None] * 100_001}, "Limits(steps="),
    ],
)
def test_a_bad_body_is_refused_in_its_own_words(data, message):
    with pytest.raises(WorkflowError) as refusal:
        from_wire(data)
    assert message in str(refusal.value)


def test_the_deepest_value_fits_in_the_deepest_child():
    deep, when = [], {"path": "x"}
    for _ in range(99):
        deep, when = [deep], {"not": when}
    read = from_json(json.dumps(nest(32, {**one(args=deep, when=when), "context": {"deep": deep}})))
    assert from_json(read.to_json()).digest == from_graph(read.graph_text).digest == read.digest
    with pytest.raises(WorkflowError, match=r"Limits\(nesting="):
        from_json(json.dumps(nest(33, one())))


def test_a_stored_graph_is_read_whatever_the_limits():
    roomy = Limits(fan_out_items=10**6, nesting=40)
    stored = from_wire(nest(40, one(fan_out={"path": "x", "max_items": 10**6})), roomy)
    assert behaviour(from_graph(stored.graph_text)) == behaviour(stored)


def test_a_stored_graph_that_is_read_in_pieces_keeps_its_bytes():
    child = Workflow("child", context={"key": b"\xff"}).step("x", "t")
    values = {"key": b"\xff", "own": {"$callboard": "bytes"}}
    stored = Workflow("w").step("a", "t", args=[b"\0"], payload=values).sub_workflow("b", child).build()
    off_loop = copy_context()
    off_loop.run(IN_PIECES.set, True)
    first, second = off_loop.run(from_graph, stored.graph_text).steps
    assert (first.args, first.payload) == (stored.steps[0].args, stored.steps[0].payload)
    assert second.child.context == child.build().context


def test_the_models_describe_themselves():
    step = WireWorkflow.model_json_schema()["$defs"]["WireStep"]
    assert (step["required"], step["additionalProperties"]) == (["name"], False)
